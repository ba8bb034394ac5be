import statistics
import timeit


def seconds_per_call(*functions, calls, rounds=31):
    """Medians. The functions take turns, so that a change in the machine's speed hits them all."""
    samples = [[timeit.timeit(f, number=calls) / calls for f in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def duration(seconds):
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
