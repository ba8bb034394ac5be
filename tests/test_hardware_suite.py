"""Runs the suite for real GPUs on the real HIP and simulated GPUs, so that it does not rot."""

import getpass
import os
import platform
import re
import sys

from tests.real_gpu.report import anonymous
from tests.support import amd_builds, builds, host, run


def hardware_suite(folder, marks):
    path = folder / "report.md"
    command = ("pytest", "tests/real_gpu", "--rocm-required", f"--report={path}", "-m", marks)
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}
    result = run(sys.executable, "-m", *command, "-p", "no:cacheprovider", env=env)
    report = path.read_text()
    for private in (os.getcwd(), sys.prefix, f"/{getpass.getuser()}/", "0cc350277756f7a7"):
        assert private not in report
    return result.returncode, report


@amd_builds
@host("igpu_and_radeon", real_hip=True)
def test_it_passes(tmp_path):
    status, report = hardware_suite(tmp_path, "not real_kernels")
    assert (status, report.count("- passed: ")) == (0, 5), report
    assert report.startswith("# ortrocm on the simulated host igpu_and_radeon")
    for source in ("hip", "rocm_smi", "sysfs"):
        assert re.search(rf"{source}: \d+ MiB used, then 512 more", report), report


@builds("rocm")
@host("radeon", real_hip=True)
def test_it_notices_that_the_simulator_has_no_kernels(tmp_path):
    status, report = hardware_suite(tmp_path, "real_kernels")
    assert status == 1
    assert "- failed: test_a_real_model_answers_as_on_the_cpu\n  - all-MiniLM" in report


@builds("migraphx")
@host("radeon", real_hip=True)
def test_it_does_not_take_the_cpus_answers_for_migraphxs(tmp_path):
    """The stand-in answers MiniLM with NaN, which a session that checks its answers would mend."""
    status, report = hardware_suite(tmp_path, "real_kernels")
    assert (status, report.count("- failed: ")) == (1, 2), report
    assert "all-MiniLM-L6-v2 differs from the CPU by at most nan" in report
    assert "Not equal to tolerance" in report


def test_the_report_names_no_host_or_user(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "rack7.example.org")
    monkeypatch.setenv("LOGNAME", "builder")
    text = "rack7.example.org RACK7 /tmp/pytest-of-builder/ /home/other/x pid 4 (private.py): 1"
    assert anonymous(text) == "<host> <host> /tmp/pytest-of-<user>/ <home>/x a process: 1"
