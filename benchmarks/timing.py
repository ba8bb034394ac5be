import statistics
import time
import timeit


def _samples(functions, calls, rounds, clock):
    """The functions take turns, so that a change in the machine's speed hits them all."""
    turns = [
        [timeit.timeit(function, number=calls, timer=clock) / calls for function in functions]
        for _ in range(rounds)
    ]
    return zip(*turns, strict=True)


def seconds_per_call(*functions, calls, rounds=31):
    """Medians of the time that passes."""
    return list(map(statistics.median, _samples(functions, calls, rounds, time.perf_counter)))


def cpu_seconds_per_call(*functions, calls, rounds):
    """Minima of this thread's CPU time, to which other work on the machine can only add."""
    return list(map(min, _samples(functions, calls, rounds, time.thread_time)))


def cpu_seconds_by_round(*functions, calls, rounds):
    """For ratios near 1. Minima would favour a function that has met a brief spell of speed."""
    return list(zip(*_samples(functions, calls, rounds, time.thread_time), strict=True))


def duration(seconds):
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
