"""The doctor on GPUs that the wheel or ROCm has no kernels for."""

import os
import re
import shutil
from pathlib import Path

import pytest

from ortrocm.doctor import targets
from ortrocm.hardware import discovery
from ortrocm.hardware.topology import KFD, read_topology
from tests.doctor.consult import commands, cures, doctor, follow, only, rocm
from tests.simulator.build import HIP, stand_ins
from tests.support import AMD, ROCM, amd_builds, builds, host

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def retarget(node, version):
    """Makes an RX 6800 XT another GPU."""
    path = Path(f"{KFD}/topology/nodes/{node}/properties")
    path.write_text(re.sub(r"(?<=gfx_target_version )\d+", str(version), path.read_text()))


def with_override(monkeypatch, variable, value):
    with monkeypatch.context() as changes:
        changes.setenv(variable, value)
        (finding,) = targets.check(read_topology(), None, ran=True)
    assert finding.severity == "error"
    return finding.cause, finding.fix


@amd_builds
@host("radeon")
def test_a_gfx1031_gets_the_override_whatever_was_tried_before(monkeypatch):
    retarget(1, 100301)
    cause, fix = only(doctor(), "kernels", "error" if AMD == ROCM else "warning")
    assert "no kernels for gfx1031" in cause
    assert fix == f"export {OVERRIDE}=10.3.0"
    assert with_override(monkeypatch, OVERRIDE, "11.0.0")[1] == fix
    assert cures(fix)


@builds("rocm")
@host("strix_halo")
def test_a_gpu_that_the_wheel_has_no_kernels_for():
    cause, fix = only(doctor(), "kernels")
    assert "no kernels for gfx1151" in cause
    assert "targets: gfx908, gfx90a, gfx942, gfx1030, gfx1100, gfx1101, gfx1200, gfx1201" in cause
    assert cures(fix)


@amd_builds
@host("radeon")
def test_an_override_of_another_generation(monkeypatch):
    for variable in (OVERRIDE, f"{OVERRIDE}_1"):
        cause, fix = with_override(monkeypatch, variable, "11.0.0")
        assert "another generation" in cause
        assert f"real target: gfx1030\n  override: {variable}='11.0.0', which is gfx1100" in cause
        assert ("the wheel's targets" in cause) == (AMD == ROCM)
        assert fix == f"unset {variable}"
    assert "not three numbers" in with_override(monkeypatch, OVERRIDE, "gfx1030")[0]


@builds("rocm")
@host("two_radeons")
def test_two_generations_get_an_override_for_one_alone():
    retarget(1, 100301)
    retarget(2, 110000)
    report = doctor(**{OVERRIDE: "10.3.0"})
    _, fix = only(report, "kernels", "warning")
    assert sorted(commands(fix)) == [f"export {OVERRIDE}_1=10.3.0", f"unset {OVERRIDE}"]
    assert cures(fix, **{OVERRIDE: "10.3.0"})


@builds("rocm")
@host("two_radeons")
def test_an_unsupported_first_card_and_a_supported_second():
    retarget(1, 100100)
    cause, fix = only(doctor(ORTROCM_DEVICE="0"), "kernels")
    assert "no kernels for gfx1010" in cause
    after = doctor(**follow(fix))
    assert (after["ok"], after["session"]["device"]["index"]) == (True, 1)

    _, fix = only(doctor(HIP_VISIBLE_DEVICES="0"), "kernels")
    assert "from 7.14" in fix
    assert "device-gfx1010" in fix
    assert commands(fix) == []


@pytest.fixture
def rocblas(tmp_path, monkeypatch):
    """Installs rocBLAS's kernels for these targets, and no others."""
    (tmp_path / HIP).symlink_to(stand_ins() / HIP)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}")
    return lambda *names: install_kernels(tmp_path, *names)


def install_kernels(folder, *names):
    kernels = folder / "rocblas/library"
    shutil.rmtree(kernels, ignore_errors=True)
    kernels.mkdir(parents=True)
    for name in names:
        (kernels / f"TensileLibrary_lazy_{name}.dat").touch()


def findings():
    discovery.survey(refresh=True)
    return targets.check(read_topology(), None, ran=False)


@builds("migraphx")
@host("radeon")
def test_the_installed_rocblas_goes_before_the_table(rocblas):
    retarget(1, 100301)
    rocblas("gfx1030")
    (finding,) = findings()
    assert "rocBLAS has no kernels for gfx1031" in finding.cause
    rocblas("gfx1030", "gfx1031")
    assert findings() == []


@builds("migraphx")
@host("radeon")
def test_a_gpu_gets_the_kernels_of_the_relative_that_rocblas_has(rocblas, monkeypatch):
    for version, relative, value in (
        (90012, "gfx900", "9.0.0"),
        (90002, "gfx900", "9.0.0"),
        (100101, "gfx1010", "10.1.0"),
        (100102, "gfx1010", "10.1.0"),
        (100307, "gfx1030", "10.3.0"),
        (110002, "gfx1100", "11.0.0"),
    ):
        retarget(1, version)
        rocblas("gfx908")
        assert commands(findings()[0].fix) == []
        rocblas("gfx908", relative)
        assert findings()[0].fix == f"export {OVERRIDE}={value}"
        with monkeypatch.context() as changes:
            changes.setenv(OVERRIDE, value)
            assert findings() == []

    retarget(1, 90006)  # it lacks gfx900's v_mad_mix instructions
    rocblas("gfx900")
    assert commands(findings()[0].fix) == []


@builds("migraphx")
@host("radeon")
def test_rocm_from_7_14_has_kernels_for_rdna_1_and_2(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", rocm(tmp_path / "rocm", "10.1.0"))
    monkeypatch.delenv("LD_LIBRARY_PATH")
    for version in (100100, 100301):
        retarget(1, version)
        assert findings() == []
    install_kernels(tmp_path / "rocm/lib", "gfx1201")
    assert "device-gfx1031" in findings()[0].fix
