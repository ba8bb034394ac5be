"""What a workload needs, and what it takes from the simulated driver."""

import gc
from dataclasses import dataclass

from tests.measure import counted_session
from tests.support import in_threads


@dataclass
class Footprint:
    peak: int
    first_calls: int  # of hipMalloc and hipFree, loading included
    repeat_calls: int


def true_need(workload):
    """The peak of live tensor bytes. With threads: the weights, and each thread's largest run."""
    sessions, (tensors, *_) = zip(*map(counted_session, workload.models), strict=True)
    need = weights = tensors.live
    for play in workload.threads:
        tensors.peak = weights
        play(*sessions)
        need += tensors.peak - weights
    return need


def footprint(driver, make_session, workload):
    """Over two equal passes. The peak is all that the kernel handed out, less HIP's queues."""
    gpu = driver.gpu
    assert gpu.allocated == 0
    gpu.reset_peaks()
    # A GEMM that takes time lets threads overlap, however few cores there are.
    gpu.gemm_us = 50 if len(workload.threads) > 1 else 0
    calls = [gpu.allocations + gpu.frees]
    sessions = [make_session(model) for model in workload.models]
    for _ in range(2):
        in_threads(lambda thread: workload.threads[thread](*sessions), len(workload.threads))
        calls.append(gpu.allocations + gpu.frees)
    sessions.clear()
    gpu.gemm_us = 0
    gc.collect()
    return Footprint(gpu.peak - gpu.hip_own, calls[1] - calls[0], calls[2] - calls[1])
