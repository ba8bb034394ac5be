"""The doctor where ROCm's libraries are missing, off the path, or hidden by an older copy."""

import os
import shutil
import sys

from tests.doctor.consult import commands, cures, distribution, doctor, library, only, rocm
from tests.simulator import parts
from tests.simulator.build import HIP, stand_ins
from tests.support import builds, cli, host, run


@builds("rocm")
@host("radeon", hip=False)
def test_the_real_wheel_on_an_older_rocm(tmp_path):
    root = rocm(tmp_path, "6.4.1", "libhipblas.so.2", "libamdhip64.so.6")
    cause, fix = only(doctor(ROCM_PATH=root), "libraries")
    assert f"wants libhipblas.so.3: found {root}/lib/libhipblas.so.2\n" in cause
    assert "wants libMIOpen.so.1: found none" in cause
    assert "built for ROCm 7.2.4, and ROCm 6.4.1 is here" in cause
    assert "AMD's onnxruntime-rocm 1.21" in fix
    assert ("uninstall" in fix) == (sys.version_info[:2] in ((3, 10), (3, 12)))


@builds("rocm")
@host("radeon", hip=False)
def test_libraries_that_pip_brought(tmp_path):
    site = tmp_path / "site packages"
    distribution(site, "rocm_sdk_core", "7.2.4")
    for package, folder in (("core", parts.rocm_smi().parent), ("libraries", stand_ins())):
        (site / f"_rocm_sdk_{package}").mkdir()
        (site / f"_rocm_sdk_{package}/lib").symlink_to(folder)
    cause, fix = only(doctor(PYTHONPATH=str(site)), "libraries")
    assert "found none" not in cause
    assert f"libMIOpen.so.1: found in {site}/_rocm_sdk_libraries/lib, where the loader" in cause
    assert [line.split()[0] for line in commands(fix)] == ["export"]
    assert cures(fix, PYTHONPATH=str(site))


@builds("migraphx")
@host("radeon", hip=False)
def test_libraries_that_pytorch_brought_under_other_names(tmp_path):
    distribution(tmp_path, "torch", "2.11.0+rocm7.2")
    folder = tmp_path / "torch/lib"
    folder.mkdir(parents=True)
    for name in ("libmigraphx_c.so.3", "libmigraphx_gpu.so", "librocblas.so.5", HIP):
        shutil.copy(stand_ins() / name, folder / name.replace("hip64.so.7", "hip64.so"))
    cause, fix = only(doctor(PYTHONPATH=str(tmp_path)), "libraries")
    assert f"{HIP}: found in {folder} as libamdhip64.so" in cause
    assert cures(fix, PYTHONPATH=str(tmp_path))


@builds("migraphx")
@host("radeon", hip=False)
def test_libraries_that_are_off_the_search_path(tmp_path):
    (tmp_path / "lib").symlink_to(stand_ins())
    cause, fix = only(doctor(ROCM_PATH=str(tmp_path)), "libraries")
    assert cause.count("where the loader does not look") == 2
    assert cures(fix)


@builds("rocm")
@host("radeon")
def test_an_older_miopen_earlier_on_the_path(tmp_path):
    old = library(tmp_path / "libMIOpen.so.1")
    path = {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}"}
    cause, fix = only(doctor(**path), "libraries")
    assert "undefined symbol: miopen" in cause
    assert f"The loader takes {old}, which hides {stand_ins()}/libMIOpen.so.1." in cause
    assert "pip" not in fix
    assert cures(fix, **path)


@builds("migraphx")
@host("radeon")
def test_a_libstdcxx_that_is_too_old_for_the_extension(tmp_path):
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "versions").write_text("GLIBCXX_3.4 { global: *; };")
    old = library(tmp_path / "lib/libstdc++.so.6", f"-Wl,--version-script,{tmp_path}/versions")
    path = {"LD_LIBRARY_PATH": f"{old.parent}:{os.environ['LD_LIBRARY_PATH']}"}
    cause, fix = only(doctor(**path), "installation")
    assert f"The loader takes {old}" in cause
    assert f"conda install -p {tmp_path} " in fix
    assert cures(fix, **path)

    environment = {**os.environ, **path}
    (line,) = cli("devices", env=environment).stderr.splitlines()
    assert line.startswith(f"ortrocm: ortrocm's extension cannot be imported: {old}: version")
    use = run(sys.executable, "-c", "import ortrocm; print(1); ortrocm.patch", env=environment)
    assert use.stdout == "1\n"
    assert use.stderr.endswith("`ortrocm doctor` says how to fix it.\n")
    result = run("sh", "-c", f"{sys.executable} -m ortrocm doctor >/dev/full", env=environment)
    assert (result.returncode, result.stderr) == (1, "ortrocm: No space left on device.\n")
