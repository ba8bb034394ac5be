"""The doctor on broken installations."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import ortrocm
from ortrocm.doctor import diagnose, linkage, trial, wheels
from tests.doctor.consult import doctor, only
from tests.simulator.build import stand_ins
from tests.support import builds, host, run

PROVIDER = "onnxruntime/capi/libonnxruntime_providers_rocm.so"


class Environment:
    """A virtual environment with ortrocm alone, in which the real pip installs small wheels."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, str(folder / "bin/python")
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        for module in (ortrocm, ortrocm._native):  # an editable install keeps them apart
            shutil.copytree(Path(module.__file__).parent, self.site / "ortrocm", dirs_exist_ok=True)
        installed = Path(sysconfig.get_path("purelib"))
        for path in (installed / "elftools", *installed.glob("ortrocm-*.dist-info")):
            (self.site / path.name).symlink_to(path)

    def pip(self, *arguments):
        result = run(sys.executable, "-m", "pip", "--python", self.python, *arguments)
        assert result.returncode == 0, result.stderr

    def install(self, name, *files):
        info = f"{name}-1.0.dist-info"
        wheel = self.folder / f"{name}-1.0-py3-none-any.whl"
        contents = {
            **dict.fromkeys(["onnxruntime/__init__.py", *files], ""),
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, text in contents.items():
                archive.writestr(path, text)
            archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in contents))
        self.pip("install", "--no-index", wheel)

    def doctor(self):
        result = run(self.python, "-m", "ortrocm", "doctor", cwd=self.folder)
        assert (result.returncode, result.stderr) == (1, "")
        assert result.stdout.count("error: ") == 1
        return result.stdout


@host("radeon")
def test_distributions_that_overwrite_one_another(tmp_path):
    environment = Environment(tmp_path)
    assert "ONNX Runtime is not installed" in environment.doctor()

    environment.install("onnxruntime_rocm", PROVIDER)
    environment.install("onnxruntime")
    report = environment.doctor()
    assert "onnxruntime 1.0 and onnxruntime-rocm 1.0 each own" in report
    assert "uninstall -y onnxruntime onnxruntime-rocm\n" in report
    assert "pip install onnxruntime-rocm numpy\n" in report

    environment.pip("uninstall", "-y", "onnxruntime")
    report = environment.doctor()
    assert "onnxruntime-rocm 1.0 owns" in report
    assert "1 of its 2 files are gone" in report

    (tmp_path / "onnxruntime.py").touch()
    assert "hides onnxruntime-rocm 1.0" in environment.doctor()


@builds("cpu")
@host("radeon")
def test_the_cpu_wheel():
    cause, fix = only(doctor(), "installation")
    assert (
        cause
        == f"onnxruntime {importlib.metadata.version('onnxruntime')} has no provider for AMD GPUs."
    )
    assert "uninstall -y onnxruntime\n" in fix


def rocm(folder, release, *names):
    (folder / ".info").mkdir()
    (folder / ".info/version").write_text(f"{release}-83\n")
    (folder / "lib").mkdir()
    for name in names:
        (folder / "lib" / name).touch()
    return str(folder)


@builds("rocm")
@host("radeon", hip=False)
def test_the_real_wheel_on_an_older_rocm(tmp_path):
    root = rocm(tmp_path, "6.4.1", "libhipblas.so.2", "libamdhip64.so.6")
    cause, fix = only(doctor(ROCM_PATH=root), "libraries")
    assert f"wants libhipblas.so.3: found {root}/lib/libhipblas.so.2\n" in cause
    assert "wants libMIOpen.so.1: found none" in cause
    assert f"{root}/lib/libamdhip64.so.6" in cause
    assert "ROCm 6.4.1 needs AMD's onnxruntime-rocm 1.21" in fix
    assert "rocm-rel-6.4.1/ onnxruntime-rocm" in fix
    assert "ln " not in fix


@builds("rocm")
@host("radeon", hip=False)
def test_the_right_rocm_with_parts_missing(tmp_path):
    _, fix = only(doctor(ROCM_PATH=rocm(tmp_path, "7.2.4", "libhipblas.so.3")), "libraries")
    assert [line.split()[0] for line in fix.splitlines()] == ["export", "#", "sudo"]


@builds("migraphx")
@host("radeon", hip=False)
def test_libraries_that_are_off_the_search_path(tmp_path):
    (tmp_path / "lib").symlink_to(stand_ins())
    cause, fix = only(doctor(ROCM_PATH=str(tmp_path)), "libraries")
    assert cause.count("where the loader does not look") == 2
    assert run("sh", "-c", f"{fix}\n{sys.executable} -m ortrocm doctor").returncode == 0


def test_an_older_wheel_on_a_newer_rocm_and_what_its_libraries_lack(tmp_path, monkeypatch):
    def library(path, *needed):
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-xc", "/dev/null", "-xnone", f"-Wl,--no-as-needed,-soname,{path.name}"]
        subprocess.run(["cc", *flags, "-o", path, *needed], check=True)
        return path

    root = rocm(tmp_path, "7.1.0", "libhipblas.so.3")
    gone = [library(tmp_path / "gone" / name) for name in ("libhipblas.so.2", "librocsolver.so.0")]
    provider = library(
        tmp_path / PROVIDER, gone[0], library(tmp_path / "lib/libMIOpen.so.1", gone[1])
    )
    monkeypatch.setattr(ortrocm.installation, "provider_libraries", lambda: [provider])
    monkeypatch.setenv("ROCM_PATH", root)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{root}/lib")
    (finding,) = linkage.check()
    assert finding.cause.splitlines()[1:] == [
        f"  wants libhipblas.so.2: found {root}/lib/libhipblas.so.3",
        "  wants librocsolver.so.0 (for libMIOpen.so.1): found none",
    ]
    assert "rocm-rel-7.1/ onnxruntime-migraphx" in finding.fix


@pytest.mark.parametrize(
    ("release", "advice"),
    [
        ("6.2.0", "ROCm 6.2 needs AMD's onnxruntime-rocm 1.18"),
        ("7.0.2", "ROCm 7.0.2 needs AMD's onnxruntime-rocm 1.22"),
        ("7.2.4", "on PyPI fits this ROCm 7.2"),
        ("5.7.1", "built for ROCm 7.2, and ROCm 5.7 is here"),
    ],
)
def test_the_wheel_that_fits(release, advice, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", rocm(tmp_path, release))
    assert advice in wheels.replacement()


@builds("migraphx")
@host("radeon")
def test_an_onnx_runtime_that_raises_crashes_or_hangs(tmp_path, monkeypatch):
    package = tmp_path / "onnxruntime"
    (package / "capi").mkdir(parents=True)
    (tmp_path / PROVIDER).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(trial, "SESSION_SECONDS", 3)
    for code, said in (
        ("raise AttributeError('_ARRAY_API not found')", "_ARRAY_API not found"),
        ("print('no numpy', flush=True); raise ImportError", "\n  no numpy"),
        ("import os; os.write(2, b'last words'); os.abort()", "signal 6 (Aborted):\n  last words"),
        ("import time; time.sleep(100)", "gave no answer in 3 s"),
    ):
        (package / "__init__.py").write_text(code)
        diagnosis = diagnose()
        assert not diagnosis.ok
        assert said in diagnosis.findings[0].cause
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
