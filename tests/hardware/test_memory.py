import concurrent.futures
import importlib.util
import os
import shutil
import time
from pathlib import Path

import pytest

import ortrocm
from ortrocm.hardware import libraries
from ortrocm.sizes import GIB, MIB
from tests.hardware.sources import ONLY_AMDSMI, smi_libraries
from tests.simulator import clients, parts
from tests.simulator.build import stand_ins
from tests.support import card_file, gpus, host, in_forked_child, on, sanitized


def each_source(name, **options):
    return pytest.mark.parametrize(
        "source",
        [
            pytest.param("hip", marks=host(name, **options)),
            pytest.param("rocm_smi", marks=host(name, **options)),
            pytest.param("amdsmi", marks=host(name, prepare=ONLY_AMDSMI, **options)),
            pytest.param("sysfs", marks=host(name, **options)),
        ],
    )


@each_source("four_shuffled")
def test_every_source_reports_the_right_gpus_vram(source, driver):
    os.environ["HIP_VISIBLE_DEVICES"] = "3,0,2"
    for node in range(4):
        driver.occupy(node, compute=(node + 1) * GIB)
    for index, node in enumerate([3, 0, 2]):
        total, used = gpus()[node].vram, (node + 1) * GIB
        expected = ortrocm.MemoryInfo(total - used, total, used, source, ())
        assert ortrocm.memory_info(index, source=source) == expected
    driver.occupy(3, compute=gpus()[3].vram)
    assert ortrocm.memory_info(0, source=source).free == 0
    assert driver.starts == (source == "hip")


@each_source("apu", meminfo=True)
def test_an_apu_reports_its_shared_pool_within_host_memory(source, driver):
    driver.occupy(compute=GIB)
    Path("/proc/meminfo").write_text("MemTotal: 33554432 kB\nMemAvailable:   20971520 kB\n")
    info = ortrocm.memory_info(source=source)
    assert (info.free, info.total) == (7 * GIB, 8 * GIB)
    Path("/proc/meminfo").write_text("MemTotal: 33554432 kB\nMemAvailable:    3145728 kB\n")
    assert ortrocm.memory_info(source=source).free == 3 * GIB


@host("apu_on_old_kernel")
def test_an_apu_that_allocates_from_its_carve_out_reports_that():
    assert ortrocm.memory_info().total == ortrocm.memory_info(source="sysfs").total == 512 * MIB


@pytest.mark.parametrize("_", [on("partitioned_mi300", 0), on("partitioned_mi300_one_address", 0)])
@sanitized
def test_a_partition_never_reports_the_whole_card(_, driver):
    driver.occupy(0, compute=20 * GIB)
    driver.occupy(5, compute=2 * GIB)
    expected = [(4 * GIB, 24 * GIB), (22 * GIB, 24 * GIB), (24 * GIB, 24 * GIB)]
    for error, source in ((0, "hip"), (1, "sysfs")):
        driver.mem_info_error = error
        found = [ortrocm.memory_info(index) for index in (0, 5, 7)]
        assert [(info.free, info.total) for info in found] == expected
        assert {info.source for info in found} == {source}
    assert "rocm_smi: it reports the whole card, not one partition" in found[0].notes


@host("pod")
def test_a_pod_reads_the_one_gpu_it_has(driver):
    driver.occupy(5, compute=92 * GIB)
    driver.mem_info_error = 1
    assert ortrocm.memory_info(0).free == 100 * GIB


@host("radeon")
def test_graphics_memory_is_not_free(driver):
    driver.occupy(compute=GIB, graphics=10 * GIB)
    info = ortrocm.memory_info()
    assert (info.free, info.used, info.source) == (5 * GIB, 11 * GIB, "hip")
    assert info.notes == ("hip says 15 GiB is free, but the kernel leaves only 5 GiB",)


@host("four_shuffled")
@sanitized
def test_falls_back_on_rocm_smi_and_leaves_the_thread_as_it_was(driver):
    clients.hip().hipSetDevice(1)
    driver.occupy(3, compute=GIB)
    driver.mem_info_error = 1
    info = ortrocm.memory_info(3)
    assert (info.free, info.source) == (23 * GIB, "rocm_smi")
    assert info.notes == ("hip: hipMemGetInfo failed with hipErrorInvalidValue (1)",)
    assert clients.hip().hipPeekAtLastError() == 0
    assert clients.current_device() == 1


@host("four_shuffled")
def test_a_probe_that_succeeds_keeps_the_device_and_another_callers_error():
    clients.hip().hipSetDevice(1)
    clients.hip().hipSetDevice(99)
    assert ortrocm.memory_info(3).source == "hip"
    assert (clients.current_device(), clients.hip().hipPeekAtLastError()) == (1, 101)


@host("radeon")
@pytest.mark.parametrize("free", [17 * GIB, -4096])
@sanitized
def test_an_impossible_answer_is_a_failure(free, driver):
    driver.mem_info_free = free
    info = ortrocm.memory_info()
    assert info.source != "hip"
    assert info.free == 16 * GIB
    assert "hip: impossible answer" in info.notes[0]


@host("radeon")
def test_the_probe_releases_the_gil(driver):
    ortrocm.memory_info()
    driver.mem_info_delay_ms = 60_000
    calls = driver.calls_by_copy[0]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        probe = pool.submit(ortrocm.memory_info)
        while driver.calls_by_copy[0] < calls + 2:  # hipGetDevice, then hipMemGetInfo
            time.sleep(0.001)
        driver.mem_info_free = 123  # in time only if Python runs during the call
        driver.mem_info_delay_ms = 0
        assert probe.result().free == 123


@host("radeon", prepare=ONLY_AMDSMI)
def test_amdsmi_answers_where_rocm_smi_cannot_be_loaded(driver, capfd):
    driver.mem_info_error = 1
    info = ortrocm.memory_info()
    assert info.source == "amdsmi"
    assert "rocm_smi: cannot load the library" in info.notes[1]
    assert "file too short" in info.notes[1]
    assert capfd.readouterr().out == ""


@host("radeon", prepare=smi_libraries(rocm_smi=True, amdsmi=True))
@pytest.mark.parametrize(("first", "second"), [("rocm_smi", "amdsmi"), ("amdsmi", "rocm_smi")])
def test_the_two_smi_libraries_are_never_both_loaded(first, second):
    assert ortrocm.memory_info(source=first).total == 16 * GIB
    with pytest.raises(ortrocm.ProbeError, match=f"clashes with {first}"):
        ortrocm.memory_info(source=second)
    assert len(libraries.loaded(libraries.ROCM_SMI) + libraries.loaded(libraries.AMD_SMI)) == 1


@host("radeon", prepare=smi_libraries(rocm_smi=False, amdsmi=False))
@sanitized
def test_sysfs_is_last_and_then_every_reason_is_listed(driver, capfd):
    driver.mem_info_error = 1
    info = ortrocm.memory_info()
    assert info.source == "sysfs"
    assert [note.partition(":")[0] for note in info.notes] == ["hip", "rocm_smi", "amdsmi"]
    card_file("mem_info_vram_used").write_text(f"{17 * GIB}\n")
    with pytest.raises(ortrocm.ProbeError, match=r"(?s)hip:.*rocm_smi:.*amdsmi:.*sysfs: imposs"):
        ortrocm.memory_info()
    assert capfd.readouterr().out == ""


@host("radeon")
def test_sysfs_is_safe_before_a_fork_and_hip_is_not_called_after_one(driver):
    ortrocm.memory_info(source="sysfs")
    assert in_forked_child(ortrocm.memory_info).source == "hip"
    ortrocm.memory_info()
    info = in_forked_child(ortrocm.memory_info)
    assert info.free == 16 * GIB
    assert "forked" in info.notes[0]
    assert driver.calls_after_fork == 0


@host("radeon")
@sanitized
def test_a_daemon_that_closes_its_descriptors_still_reads_the_gpu(driver, tmp_path):
    driver.occupy(compute=GIB)
    ortrocm.memory_info(source="sysfs")
    (tmp_path / "other").write_text("7\n")
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.exists() and link.resolve().name == "mem_info_vram_used":
            os.dup2(os.open(tmp_path / "other", os.O_RDONLY), int(link.name))
            break
    else:
        pytest.fail("the counter is not kept open")
    assert ortrocm.memory_info(source="sysfs").used == GIB


@host("radeon", real_hip=True, env={"LD_PRELOAD": ""})
def test_the_real_hip_library_with_no_kernel_driver_is_passed_over():
    info = ortrocm.memory_info()
    assert info.total == 16 * GIB
    assert info.notes[0].startswith("hip: hipGetDeviceCount failed with hipError")
    assert Path(libraries.loaded(libraries.HIP)[0]).resolve().is_relative_to(parts.hip())


@host("radeon")
def test_an_unknown_source():
    with pytest.raises(ValueError, match="hip, rocm_smi, amdsmi, sysfs"):
        ortrocm.memory_info(source="rocm-smi")


@host("radeon", prepare=smi_libraries(rocm_smi=False, amdsmi=False))
def test_an_amdsmi_that_bundles_its_library(driver, tmp_path, monkeypatch):
    """The installed package, laid out as AMD's later wheels are: with no libamd_smi.so anywhere."""
    installed = Path(importlib.util.find_spec("amdsmi").origin).parent
    package = Path(shutil.copytree(installed, tmp_path / "amdsmi"))
    bundled = shutil.copy(stand_ins() / "amdsmi/libamd_smi.so", package / "libamd_smi_python.so")
    wrapper = package / "amdsmi_wrapper.py"
    loader = f"find_smi_library = lambda: (ctypes.CDLL({str(bundled)!r}), '')\n"
    before, call, after = wrapper.read_text().partition("try:\n    _libraries['libamd_smi.so']")
    wrapper.write_text(before + loader + call + after)
    monkeypatch.syspath_prepend(tmp_path)
    driver.occupy(compute=GIB)
    assert ortrocm.memory_info(source="amdsmi").free == 15 * GIB
