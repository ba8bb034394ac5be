import time
import timeit


def seconds_per_call(*functions, calls, rounds=31, clock=time.perf_counter):
    """Minima, since other work can only add time. The functions take turns, so that a change in
    the machine's speed hits them all."""
    samples = [
        [timeit.timeit(function, number=calls, timer=clock) / calls for function in functions]
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*samples, strict=True)]


def duration(seconds):
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
