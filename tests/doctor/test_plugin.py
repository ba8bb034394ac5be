"""The doctor on stock ONNX Runtime with AMD's plugin."""

from ortrocm import installation
from ortrocm.doctor import model as model_check
from tests.doctor.consult import commands, doctor, only
from tests.doctor.test_model import in_a_row, saved
from tests.models import chain
from tests.support import MIGRAPHX, builds, host

pytestmark = builds("plugin")


@host("radeon")
def test_it_is_a_healthy_installation_and_a_failure_does_not_tear_it_down(tmp_path, driver):
    report = doctor("--model", saved(tmp_path, chain()))
    assert (report["findings"], report["nodes"]) == ([], {MIGRAPHX: 1})

    _, _, (finding,) = model_check.check(saved(tmp_path, in_a_row("Hardmax")))
    assert "MIGraphX refuses Hardmax (1)." in finding.cause

    driver.compile_error = 1
    cause, fix = only(doctor(), "session")
    assert "migraphx_program_compile: Error: the simulator was told to fail" in cause
    assert "install" not in fix


@host("radeon")
def test_a_plugin_with_no_migraphx(tmp_path):
    package = installation.plugin().library.parent
    (tmp_path / package.name).symlink_to(package)
    (tmp_path / "migraphx_libs.py").touch()  # ahead of the real one
    cause, fix = only(doctor(PYTHONPATH=str(tmp_path), LD_LIBRARY_PATH=""), "libraries")
    assert "wants libmigraphx_c.so.3: found none" in cause
    assert "MIGraphX" in fix or "migraphx-libs" in fix
    assert not any("uninstall" in command for command in commands(fix))


@host("wsl2")
def test_the_plugin_finds_no_gpu_on_wsl2():
    cause, fix = only(doctor(), "access")
    assert ("WSL2" in cause, commands(fix)) == (True, [])
