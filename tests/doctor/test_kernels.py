"""The doctor on GPUs that the wheel or ROCm has no kernels for."""

import os
from pathlib import Path

from ortrocm.doctor import targets
from ortrocm.hardware.topology import KFD, read_topology
from tests.doctor.consult import commands, cures, doctor, follow, only
from tests.simulator.build import HIP, stand_ins
from tests.support import AMD, ROCM, amd_builds, builds, host

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def retarget(node, version):
    """Makes an RX 6800 XT another GPU."""
    path = Path(f"{KFD}/topology/nodes/{node}/properties")
    path.write_text(path.read_text().replace("version 100300", f"version {version}"))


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
    assert fix.startswith("# No published wheel")
    assert commands(fix) == []


@builds("migraphx")
@host("radeon")
def test_the_installed_rocblas_goes_before_the_table(tmp_path, monkeypatch):
    retarget(1, 100301)
    (tmp_path / HIP).symlink_to(stand_ins() / HIP)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}")
    kernels = tmp_path / "rocblas/library"
    kernels.mkdir(parents=True)
    (kernels / "TensileLibrary_lazy_gfx1030.dat").touch()
    (finding,) = targets.check(read_topology(), None, ran=False)
    assert "rocBLAS has no kernels for gfx1031" in finding.cause
    (kernels / "TensileLibrary_lazy_gfx1031.dat").touch()
    assert targets.check(read_topology(), None, ran=False) == []
