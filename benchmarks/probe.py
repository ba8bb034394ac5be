"""Reading memory, against calling the real rocm_smi directly."""

import ctypes
import resource

import ortrocm
from benchmarks.timing import duration, seconds_per_call
from ortrocm.hardware import libraries
from tests.simulator.driver import Driver


def query():
    for function in (smi.rsmi_dev_memory_total_get, smi.rsmi_dev_memory_usage_get):
        assert function(0, 0, ctypes.byref(figure)) == 0


def restart_and_query():
    smi.rsmi_shut_down()
    smi.rsmi_init(ctypes.c_uint64(0))
    query()


def sysfs():
    return ortrocm.memory_info(source="sysfs")


# rocm_smi 5.7.1 leaks descriptors on every restart.
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
Driver.attach().mem_info_error = 1
assert ortrocm.memory_info().source == "rocm_smi"
(loaded,) = libraries.loaded(libraries.ROCM_SMI)
print(f"loaded: {loaded}")
smi, figure = ctypes.CDLL(loaded), ctypes.c_uint64()

for name, ours, baseline, theirs, calls in (
    ("sysfs", sysfs, "a kept-open query", query, 1000),
    ("fallback", ortrocm.memory_info, "init, query, shut_down", restart_and_query, 20),
):
    fast, slow = seconds_per_call(ours, theirs, calls=calls)
    print(f"{name}: {duration(fast)}; {baseline}: {duration(slow)}; {slow / fast:.1f}x faster")
