"""The doctor on hosts whose ONNX Runtime is sound."""

import dataclasses
import os
from pathlib import Path

import pytest

from ortrocm.doctor import access, apus, child, trial
from ortrocm.doctor.masks import check as check_masks
from ortrocm.hardware.topology import KFD, read_topology
from ortrocm.sizes import GIB
from tests.doctor.consult import commands, cures, doctor, library, only
from tests.simulator.build import stand_ins
from tests.support import AMD, amd_builds, builds, card_file, cli, host, on

NVIDIA = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"


@amd_builds
@pytest.mark.parametrize(
    "name",
    [
        on("igpu_and_radeon", "RX 6800"),
        on("pod", "MI300X"),
        on("partitioned_mi300", "MI300X"),
        on("four_shuffled", "0000:83:00.0", env={"HIP_VISIBLE_DEVICES": "2"}),
    ],
)
def test_a_healthy_host_gets_one_line(name, driver):
    driver.occupy(driver.gpu_count - 1, compute=4 * GIB)
    result = cli("doctor")
    assert (result.returncode, result.stderr) == (0, "")
    (line,) = result.stdout.splitlines()
    assert line.startswith("OK: ")
    assert AMD in line
    assert name in line
    assert sum(gpu.gemms for gpu in driver.gpus) > 0


@builds("rocm", "migraphx")
@host("wsl2")
def test_wsl2_is_healthy_with_no_amdgpu_driver(driver):
    test_a_healthy_host_gets_one_line("RX 6800", driver)


@builds("rocm")
@host("two_radeons")
def test_an_absent_a_forbidden_and_a_denied_device_get_different_answers():
    denial = str(stand_ins() / "libcgroup_denial.so")
    for denied in ("/dev/kfd", "/dev/dri/"):
        cause, fix = only(doctor(LD_PRELOAD=denial, DENIED_DEVICES=denied), "access")
        assert cause.startswith(denied)
        assert "device cgroup" in cause
        assert "--device /dev/kfd --device /dev/dri" in fix

    for path in map(Path, ("/dev/kfd", "/dev/dri/renderD129")):
        path.chmod(0o060)  # the test owns it, so this refuses as another group's 660 would
        cause, _ = only(doctor(), "access")
        assert cause.startswith(f"{path}: permission denied. It has gid {path.stat().st_gid} ")
        path.chmod(0o600)

    Path("/dev/kfd").unlink()
    cause, fix = only(doctor(), "access")
    assert cause.startswith("/dev/kfd: absent, though the kernel lists a GPU")
    assert "--device /dev/kfd" in fix


@host("radeon")
def test_the_fix_for_a_wrong_group_has_its_number(monkeypatch):
    Path("/dev/kfd").chmod(0o060)
    monkeypatch.setattr(os, "getegid", lambda: 4321)  # a user namespace has one gid only
    monkeypatch.setattr(os, "getgroups", list)
    (finding,) = access.check(read_topology())
    assert "usermod -aG 0 " in finding.fix
    assert "--group-add 0 " in finding.fix


@host("two_radeons")
def test_a_cgroup_that_hides_every_node():
    for number in (1, 2):
        Path(f"{KFD}/topology/nodes/{number}/properties").chmod(0)
    (finding,) = access.check(read_topology())
    assert finding.cause.startswith("2 GPU(s): denied by the device cgroup")


@builds("migraphx")
@host("no_gpu", hip=False)
def test_with_no_gpu_nothing_is_to_be_installed():
    cause, fix = only(doctor(), "access")
    assert "amdgpu is not loaded" in cause
    assert commands(fix) == ["sudo modprobe amdgpu"]

    card = Path("/sys/bus/pci/devices/0000:03:00.0")
    card.mkdir(parents=True)
    (card / "class").write_text("0x030000\n")
    (card / "vendor").write_text("0x10de\n")
    (finding,) = access.check(read_topology())
    assert ("no AMD GPU" in finding.cause, commands(finding.fix)) == (True, [])
    (card / "vendor").write_text("0x1002\n")
    (card / "driver").symlink_to("../../drivers/vfio-pci")
    assert "bound to vfio-pci" in access.check(read_topology())[0].cause


@builds("migraphx")
@host("four_shuffled")
@pytest.mark.parametrize(
    ("masks", "severity", "said"),
    [
        (
            {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"},
            "error",
            [
                "0000:c3:00.0: hidden by ROCR_VISIBLE_DEVICES='1'",
                "0000:03:00.0: hidden by HIP_VISIBLE_DEVICES='1', which counts from 0 among the 1",
            ],
        ),
        ({"CUDA_VISIBLE_DEVICES": NVIDIA}, "error", ["CUDA_VISIBLE_DEVICES names an NVIDIA GPU"]),
        ({"HIP_VISIBLE_DEVICES": ""}, "error", ["hidden by HIP_VISIBLE_DEVICES=''"]),
        ({"ROCR_VISIBLE_DEVICES": "7", "CUDA_VISIBLE_DEVICES": "7"}, "error", ["ROCR_VISIBLE"]),
        (
            {"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"},
            "warning",
            ["0000:03:00.0: hidden by CUDA_VISIBLE_DEVICES='1,2'"],
        ),
        ({"GPU_DEVICE_ORDINAL": "1"}, "warning", ["only OpenCL"]),
    ],
    ids=["stacked", "nvidia", "empty", "both-wrong", "stacked-partly", "ordinal"],
)
def test_it_names_the_variable_that_hid_each_gpu_and_its_fix_works(masks, severity, said):
    cause, fix = only(doctor(**masks), "visibility", severity)
    assert all(text in cause for text in said), cause
    assert cures(fix, **masks)


@host("four_shuffled")
def test_a_fix_for_a_mask_shows_no_gpu_that_it_did_not_name(monkeypatch):
    for name, mask, cause, fixed in (
        ("HIP_VISIBLE_DEVICES", "1, 2", "a space", "1,2"),
        ("HIP_VISIBLE_DEVICES", "2,4,3", "4 selects no GPU", "2,3"),
        ("ROCR_VISIBLE_DEVICES", "2,3,4", "4 selects no GPU", "2,3"),
    ):
        with monkeypatch.context() as changes:
            changes.setenv(name, mask)
            (finding,) = check_masks(read_topology())
        assert (cause in finding.cause, finding.fix) == (True, f"export {name}={fixed}")


@amd_builds
@host("radeon")
def test_memory_sources_that_fail_or_disagree(driver):
    driver.occupy(graphics=10 * GIB)
    cause, _ = only(doctor(), "memory", "warning")
    assert "graphics memory" in cause
    assert "hip      16 GiB free of 16 GiB\n    rocm_smi 6 GiB free of 16 GiB\n    amdsmi" in cause
    assert "sysfs    6 GiB free of 16 GiB" in cause

    driver.mem_info_free = GIB
    assert "Sessions get HIP's figure" in only(doctor(), "memory", "warning")[0]

    driver.mem_info_error = 1
    cause, fix = only(doctor(), "memory", "warning")
    assert "driver is older than this ROCm. ortrocm covers it: it reads rocm_smi" in cause
    assert "hipErrorInvalidValue" in cause
    assert fix.startswith("# On the host")

    card_file("mem_info_vram_used").chmod(0)
    assert "No source can read" in doctor()["findings"][-1]["cause"]


@builds("rocm")
@host("radeon")
def test_what_only_a_real_session_shows(driver):
    assert only(doctor(ORTROCM_MEMORY_LIMIT="80"), "session")[1] == "unset ORTROCM_MEMORY_LIMIT"
    assert only(doctor(ORTROCM_DEVICE="cpu"), "session")[1] == "unset ORTROCM_DEVICE"
    driver.skip_arithmetic = 1
    assert "The GPU computed" in only(doctor(), "session")[0]
    driver.gpu.rejected = 1
    assert "HIP does not start" in only(doctor(), "session")[0]


@builds("migraphx")
@host("radeon")
def test_it_finds_the_one_variable_that_breaks_a_session(tmp_path):
    (tmp_path / "tool.c").write_text("int migraphx_program_run_async() { __builtin_trap(); }")
    crash = library(tmp_path / "libtool.so", tmp_path / "tool.c")
    variables = {"MIOPEN_FIND_MODE": "2", "LD_PRELOAD": str(crash)}
    cause, fix = only(doctor(**variables), "session")
    assert f"The cause is LD_PRELOAD='{crash}'." in cause
    assert commands(fix) == ["unset LD_PRELOAD"]
    assert cures(fix, **variables)


def test_a_failure_that_does_not_come_back_is_blamed_on_nothing(monkeypatch):
    monkeypatch.setattr(trial, "run", lambda changes: child.Result("", {"error": None}))
    finding = trial.explain(child.Result("", {"onnxruntime": "1.22", "error": "Fail: once"}))
    assert "It passed when it was tried again." in finding.cause
    assert "export" not in finding.fix


@amd_builds
@host("two_radeons")
def test_a_gpu_that_hangs_is_named_and_not_tried_again(driver):
    driver.gpu_hang = 1
    cause, fix = only(doctor(MIOPEN_FIND_MODE="2", HSA_ENABLE_SDMA="0"), "session")
    assert [gpu.gemms for gpu in driver.gpus[:2]] == [1, 0]
    assert "The GPU hung" in cause
    assert "dmesg" in fix


@pytest.mark.parametrize(
    "harm",
    [
        child.Result("HW Exception by GPU node-1 reason :GPU Hang", death="crashed"),
        child.Result("HW Exception by GPU node-1 reason :ECC", death="crashed"),
        child.Result("param type mismatch\nMemory access fault by GPU node-1", death="crashed"),
        child.Result(
            "Queue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION", death="crashed"
        ),
        child.Result("", death="gave no answer", hung=True),
    ],
    ids=["hang", "ecc", "fault-after-another-symptom", "queue", "silence"],
)
def test_no_trial_follows_one_that_has_harmed_the_gpu(harm, monkeypatch):
    tried = []
    monkeypatch.setenv("MIOPEN_FIND_MODE", "2")
    monkeypatch.setattr(trial, "run", lambda changes: tried.append(changes) or harm)
    trial.explain(dataclasses.replace(harm, facts={"onnxruntime": "1.22"}))
    assert tried == []
    trial.explain(child.Result("", {"onnxruntime": "1.22", "error": "Fail: harmless"}))
    assert len(tried) == 1


@builds("migraphx")
@host("wsl2")
def test_wsl2_where_hip_lists_no_gpu(driver):
    driver.dxg_is_opt_in = 1
    cause, fix = only(doctor(), "session")
    assert "before 7.13" in cause
    assert commands(fix) == ["export HSA_ENABLE_DXG_DETECTION=1"]
    assert cures(fix)

    driver.gpu.rejected = 1
    _, fix = only(doctor(HSA_ENABLE_DXG_DETECTION="1"), "access")
    assert "librocdxg" in fix
    assert "dmesg" not in fix


@builds("migraphx")
@host("apu_with_a_large_carve_out")
def test_an_apu_whose_carve_out_hip_does_not_use():
    cause, fix = only(doctor(), "memory", "warning")
    assert "has 96 GiB set aside in the BIOS, but HIP sees 16 GiB" in cause
    assert "before Linux 6.15" in cause
    assert "ttm.pages_limit=25165824" in fix

    card_file("mem_info_gtt_total").write_text(f"{120 * GIB}\n")
    (finding,) = apus.check(read_topology())
    assert "amdgpu.gttsize" in finding.cause


@pytest.mark.parametrize(
    "_", [on(name, 0) for name in ("apu", "apu_on_old_kernel", "apu_with_equal_halves", "mi300a")]
)
def test_an_apu_that_gets_its_larger_pool_is_no_finding(_):
    assert apus.check(read_topology()) == []


@builds("migraphx")
@host("radeon")
def test_the_cpus_answer_does_not_hide_a_gpu_that_computes_wrongly(driver):
    driver.wrong_answers = 50
    assert "The GPU computed" in trial.run().error
