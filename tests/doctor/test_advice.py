"""Which wheel or package the doctor names, on machines that are described and not run."""

import importlib.util
import platform
import shutil
import sys

import pytest

from ortrocm import installation
from ortrocm.doctor import distributions, linkage, packages, releases, shell, wheels
from ortrocm.doctor import rocm as rocms
from tests.doctor.consult import commands, distribution, library, rocm

ORT = ("onnxruntime/__init__.py", "onnxruntime/capi/libonnxruntime.so.1.29.0")
PLUGIN = ("onnxruntime_ep_migraphx/__init__.py", "onnxruntime_ep_migraphx/libmigraphx-ep.so")
PROVIDER = "onnxruntime/capi/libonnxruntime_providers_rocm.so"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine, and returns its site-packages, which holds pip and NumPy 2."""
    site = tmp_path / "site"
    distribution(site, "numpy", "2.4.0", "pip/__init__.py")
    monkeypatch.setattr(sys, "path", [str(site), *(p for p in sys.path if "-packages" not in p)])
    for name in ("onnxruntime", "pip"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    for name in ("ROCM_PATH", "ROCM_HOME", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(rocms, "_ROOTS", (f"{tmp_path}/opt/rocm",))
    monkeypatch.setattr(rocms, "system_folders", lambda: (f"{tmp_path}/usr/lib64",))
    monkeypatch.setattr(shell.os, "geteuid", lambda: 1000)

    def describe(release=None, *names, python="3.12", glibc="2.39", system="ubuntu"):
        if release:
            monkeypatch.setenv(
                "LD_LIBRARY_PATH", rocm(tmp_path / "opt/rocm", release, *names) + "/lib"
            )
        monkeypatch.setattr(wheels, "PYTHON", python)
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": system})
        return site

    return describe


def pip_commands(fix):
    return [line.partition(" -m pip ")[2] for line in commands(fix)]


def provider(site, *needed, built_for=None):
    """The ROCm provider, linked to libraries that this machine lacks."""
    distribution(site, "onnxruntime_rocm", "1.22.2", *ORT, PROVIDER)
    links = [library(site.parent / "elsewhere" / n) if isinstance(n, str) else n for n in needed]
    runpath = [f"-Wl,-rpath,/opt/rocm-{built_for}/lib"] if built_for else []
    library(site / PROVIDER, "-nostdlib", *links, *runpath)


@pytest.mark.parametrize(
    ("release", "python", "glibc", "installs"),
    [
        ("6.2.0", "3.10", "2.35", ["rocm-rel-6.2/ onnxruntime-rocm", "'numpy<2'"]),
        ("6.4.1", "3.12", "2.39", ["rocm-rel-6.4.1/ onnxruntime-rocm"]),
        ("6.3.4", "3.12", "2.39", ["rocm-rel-6.3.1/ onnxruntime-rocm"]),
        ("7.1.0", "3.10", "2.35", ["rocm-rel-7.1/ onnxruntime-migraphx"]),
        ("7.2.4", "3.13", "2.41", ["install onnxruntime-migraphx"]),
        ("7.2.4", "3.12", "2.28", ["rocm-rel-7.2.4/ onnxruntime-migraphx"]),
        ("7.2.3", "3.12", "2.28", ["rocm-rel-7.2.3/ onnxruntime-migraphx"]),
        ("7.2.2", "3.12", "2.28", ["rocm-rel-7.2.2/ onnxruntime-migraphx"]),
        ("7.2.4", "3.10", "2.28", ["rocm-rel-7.2.1/ onnxruntime-migraphx"]),
        ("7.2.0", "3.10", "2.28", ["rocm-rel-7.2/ onnxruntime-migraphx"]),
        ("7.1.1", "3.12", "2.39", ["rocm-rel-7.1/ onnxruntime-migraphx"]),
        ("7.14.0", "3.12", "2.39", ["1.23.2%2Brocm7.14.0-cp312"]),
    ],
)
def test_the_wheel_that_fits(machine, release, python, glibc, installs):
    distribution(machine(release, python=python, glibc=glibc), "onnxruntime", "1.29.0", *ORT)
    removal, *rest = pip_commands(distributions.check()[0].fix)
    assert removal == "uninstall -y onnxruntime"
    assert all(text in command for text, command in zip(installs, rest, strict=True))


@pytest.mark.parametrize(
    ("release", "python", "said"),
    [
        ("6.4.1", "3.11", "no wheel for ROCm 6.4.1 and Python 3.11"),
        ("6.1.3", "3.12", "for Python 3.10, with"),
        ("10.1.0", "3.14", "for Python 3.12, with"),
        ("5.7.1", "3.10", "knows no ONNX Runtime wheel for ROCm 5.7.1"),
        ("11.0.0", "3.12", "knows no ONNX Runtime wheel for ROCm 11.0.0"),
    ],
)
def test_nothing_is_removed_where_no_wheel_fits(machine, release, python, said):
    distribution(machine(release, python=python), "onnxruntime", "1.29.0", *ORT)
    (finding,) = distributions.check()
    assert (said in finding.fix, commands(finding.fix)) == (True, [])


def test_every_row_is_offered_to_its_own_machine_and_has_a_source(machine, monkeypatch):
    machine()
    for wheel in releases.WHEELS:
        for python in wheel.pythons:
            monkeypatch.setattr(wheels, "PYTHON", python)
            assert wheels.fitting(wheel.rocm, wheel.name).rocm[:2] == wheel.rocm[:2]
        assert wheel.source.startswith("https://") or "PyPI" in wheel.source


def test_the_release_of_a_rocm_from_pip_or_pytorch_or_the_distribution(machine, tmp_path):
    site = machine()
    assert wheels.rocm_release() is None
    distribution(site, "torch", "2.8.0+rocm6.4", "torch/lib/libamdhip64.so")
    assert wheels.rocm_release() == (6, 4)
    distribution(tmp_path, "fedora", "43", "usr/lib64/libamdhip64.so.7.1.52802")
    assert wheels.rocm_release() == (7, 1)
    distribution(tmp_path, "fedora", "45", "usr/lib64/libamdhip64.so.7.15.26333")
    assert wheels.rocm_release() == (10, 0)
    distribution(site, "rocm_sdk_core", "10.1.0", "_rocm_sdk_core/lib/libamdhip64.so.7")
    assert wheels.rocm_release() == (10, 1, 0)


def test_rocm_10_gets_the_plugin_over_the_stock_wheel(machine):
    site = machine("10.1.0")
    distribution(site, "onnxruntime", "1.32.0", *ORT)
    distribution(site, "onnxruntime_ep_migraphx", "0.0.1", PLUGIN[0])
    (finding,) = distributions.check()
    assert "0.0.1 is a placeholder" in finding.cause
    (command,) = pip_commands(finding.fix)
    assert command.endswith("migraphx==1.0.0+rocm10.1.0 migraphx-libs==2.18.0+rocm10.1.0")


@pytest.mark.parametrize("release", ["10.1.0", "7.2.4", "11.0.0", None])
def test_the_plugin_is_never_torn_down(machine, release):
    site = machine(release)
    distribution(site, "onnxruntime_ep_migraphx", "1.0.0+rocm10.1.0", *PLUGIN)
    assert pip_commands(distributions.check()[0].fix) == ["install onnxruntime==1.29.0"]

    distribution(site, "onnxruntime", "1.24.0", *ORT)
    importlib.invalidate_caches()
    (finding,) = distributions.check()
    assert "plugin needs 1.29.0, and onnxruntime 1.24.0 is here" in finding.cause
    assert pip_commands(finding.fix) == ["install onnxruntime==1.29.0"]

    shutil.rmtree(site / "onnxruntime-1.24.0.dist-info")
    distribution(site, "onnxruntime", "1.32.0", *ORT)
    assert distributions.check() == []
    needed = library(site.parent / "elsewhere/libmigraphx_c.so.3")
    library(site / PLUGIN[1], "-nostdlib", needed)
    (finding,) = linkage.check()
    assert "uninstall" not in finding.fix
    assert ("migraphx-libs==2.18.0+rocm10.1.0" in finding.fix) == (release in ("10.1.0", None))

    distribution(site, "onnxruntime_gpu", "1.27.0", *ORT)
    assert pip_commands(distributions.check()[0].fix) == [
        "uninstall -y onnxruntime-gpu",
        "install --force-reinstall --no-deps onnxruntime==1.32.0",
    ]


@pytest.mark.parametrize(
    ("system", "from_amd", "command"),
    [
        ("ubuntu", True, "sudo apt install miopen-hip"),
        ("rhel", True, "sudo dnf install miopen-hip"),
        ("arch", True, "sudo pacman -S miopen-hip"),
        ("fedora", False, "sudo dnf install 'libMIOpen.so.1()(64bit)'"),
        ("debian", False, "sudo apt install libmiopen1"),
        ("nixos", False, None),
    ],
)
def test_one_missing_library_takes_one_package(machine, tmp_path, system, from_amd, command):
    if from_amd:
        site = machine("7.2.4", "libamdhip64.so.7", system=system)
    else:
        site = machine(system=system)
        distribution(tmp_path / "usr/lib64", "hip", "7", "libamdhip64.so.7", "libamdhip64.so.7.2.5")
    provider(site, "libamdhip64.so.7", "libMIOpen.so.1", built_for="7.2.4")
    (finding,) = linkage.check()
    assert finding.cause.splitlines()[1:] == ["  wants libMIOpen.so.1: found none"]
    assert commands(finding.fix) == ([command] if command else [])


def test_an_older_wheel_on_a_newer_rocm_and_what_its_libraries_lack(machine, tmp_path):
    site = machine("7.1.0", "libhipblas.so.3")
    solver = library(tmp_path / "gone/librocsolver.so.0")
    miopen = library(tmp_path / "opt/rocm/lib/libMIOpen.so.1", "-nostdlib", solver)
    provider(site, "libhipblas.so.2", miopen)
    assert installation.provider_libraries() == [site / PROVIDER]
    (finding,) = linkage.check()
    assert finding.cause.splitlines()[1:] == [
        f"  wants libhipblas.so.2: found {miopen.parent}/libhipblas.so.3",
        "  wants librocsolver.so.0 (for libMIOpen.so.1): found none",
    ]
    assert "rocm-rel-7.1/ onnxruntime-migraphx" in finding.fix


def test_a_library_that_is_no_part_of_rocm_and_an_environment_without_pip(machine, monkeypatch):
    site = machine("7.2.4")
    assert commands(packages.providing(["libnuma.so.1", "libdrm_amdgpu.so.1"])) == [
        "sudo apt install libnuma1 libdrm-amdgpu1"
    ]
    shutil.rmtree(site / "pip")
    monkeypatch.setattr(shutil, "which", lambda name: name == "uv")
    assert shell.pip("uninstall", "x").startswith("uv pip uninstall --python ")
