"""What the stand-in driver saw, and the faults it can be told to show.

The state is a file that every process on the host maps; native/state.h has the same layout.
"""

import ctypes
import mmap
import os
from pathlib import Path

from .tree import usage_counter

STATE_FILE = Path("/dev/simulator")
# What rocBLAS 7.2 takes for each handle, except on gfx94x.
HANDLE_WORKSPACE = 32 * 2**20

# As `gemm_us`, this holds a GEMM until the test lowers it.
HELD = 60_000_000


def _integers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class GpuState(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char * 128) for name in ("address", "uuid", "name", "arch", "counter")),
        *_integers("gpu_id render_minor total integrated"),
        *_integers("other_compute graphics rejected gemm_us"),
        *_integers("held peak allocations selections gemms"),
        *_integers("hip_own hip_cached allocated_peak frees"),
    )

    @property
    def allocated(self):
        """Bytes in the 2 MiB blocks that hold live allocations.

        `held` is all that the kernel handed out: this, the memory of HIP's queues (`hip_own`), and
        the emptied blocks that HIP keeps (`hip_cached`). Only the stand-in HIP reports those two.
        """
        return self.held - self.hip_own - self.hip_cached

    def reset_peaks(self):
        self.peak, self.allocated_peak = self.held, self.allocated


class Driver(ctypes.Structure):
    _fields_ = (
        *_integers("mem_info_error mem_info_free mem_info_delay_ms failing_allocation"),
        *_integers("failures_in_a_row blas_error stream_error bare_allocations skip_arithmetic"),
        *_integers("late_streams search_error convolution_workspace handle_workspace"),
        *_integers("gpu_hang dxg_is_opt_in"),
        *_integers("compile_error compiler_crash run_error wrong_answers compiler_prints"),
        *_integers("nan_answers load_error old_heading"),
        ("faulty_operator", ctypes.c_char * 64),
        *_integers("compiles loads"),
        *_integers("starts bytes_to_device bytes_to_host host_spills bad_frees"),
        *_integers("calls_after_fork calls_at_exit"),
        ("calls_by_copy", ctypes.c_int64 * 2),
        ("gpu_count", ctypes.c_int64),
        ("gpus", GpuState * 8),
        ("processes", ctypes.c_int64 * 25 * 128),
    )

    @classmethod
    def attach(cls):
        with STATE_FILE.open("r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def __setattr__(self, name, value):
        # Without arithmetic every answer is wrong, and ortrocm would rightly leave the GPU.
        if name == "skip_arithmetic" and value:
            os.environ["ORTROCM_VERIFY"] = "0"
        super().__setattr__(name, value)

    @property
    def gpu(self):
        return self.gpus[0]

    @property
    def held(self):
        """Bytes held on each GPU, in KFD order."""
        return [gpu.held for gpu in self.gpus[: self.gpu_count]]

    @property
    def allocated(self):
        """The same, without HIP's own memory."""
        return [gpu.allocated for gpu in self.gpus[: self.gpu_count]]

    def occupy(self, node=0, *, compute=0, graphics=0):
        """Let other programs use a GPU. HIP counts `compute`; only the kernel counts `graphics`."""
        gpu = self.gpus[node]
        gpu.other_compute, gpu.graphics = compute, graphics
        if not gpu.counter:
            return
        card = [other for other in self.gpus if other.counter == gpu.counter]
        # Another thread may be freeing memory with the GIL held, so this cannot take the host's
        # lock. Like add_usage in native/memory.h, it writes until what it wrote is still true.
        written = None
        with open(os.open(gpu.counter, os.O_WRONLY | os.O_CREAT), "wb") as counter:
            while (used := sum(g.held + g.other_compute + g.graphics for g in card)) != written:
                os.pwrite(counter.fileno(), b"%020d\n" % (written := used), 0)
        process = Path("/sys/class/kfd/kfd/proc/1")
        process.mkdir(exist_ok=True)
        (process / f"vram_{gpu.gpu_id}").write_text(f"{compute}\n")


def initial_state(host):
    driver = Driver(gpu_count=len(host.gpus), mem_info_free=-1, failures_in_a_row=1)
    driver.handle_workspace = HANDLE_WORKSPACE
    for state, gpu in zip(driver.gpus, host.gpus, strict=False):
        state.address = gpu.hip_address.encode()
        state.uuid = f"{gpu.unique_id:016x}".encode() if gpu.unique_id else b"XX"
        state.name = gpu.name.encode()
        state.arch = f"{gpu.arch}:xnack-".encode()
        state.counter = b"" if host.wsl else usage_counter(gpu).encode()
        state.gpu_id = gpu.gpu_id
        state.render_minor = gpu.render_minor
        state.total = gpu.size
        state.integrated = gpu.integrated
    return bytes(driver)
