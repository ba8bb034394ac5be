"""The driver calls that MiniLM makes once a shape has been run a few times, for many shapes."""

import collections
import itertools

import onnxruntime

import ortrocm
from tests.models import minilm, tokens
from tests.simulator.driver import Driver

BATCHES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
LENGTHS = (4, 8, 12, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512)
SHAPES = list(itertools.product(BATCHES, LENGTHS))
RUNS, STEADY_FROM = 8, 4


def calls_in_each_run(session, shape):
    feed = tokens(*shape)
    for _ in range(RUNS):
        before = driver.gpu.allocations + driver.gpu.frees
        session.run(None, feed)
        yield driver.gpu.allocations + driver.gpu.frees - before


def report(name, session_for_shape):
    calls = {shape: list(calls_in_each_run(session_for_shape(), shape)) for shape in SHAPES}
    restless = {shape: runs for shape, runs in calls.items() if any(runs[STEADY_FROM - 1 :])}
    last = collections.Counter(
        max((n for n, count in enumerate(runs, 1) if count), default=0) for runs in calls.values()
    )
    print(
        f"{name}: {len(restless)} of {len(SHAPES)} shapes call the driver from run {STEADY_FROM} "
        f"on; target 0{', MISSED' * bool(restless)}"
    )
    print(f"  shapes by their last run with a call: {dict(sorted(last.items()))}")
    for (batch, length), runs in restless.items():
        print(f"  {batch}x{length}: {runs}")


onnxruntime.set_default_logger_severity(3)
driver = Driver.attach()
driver.skip_arithmetic = 1
report("a new session for each shape", lambda: ortrocm.InferenceSession(minilm()))
shared = ortrocm.InferenceSession(minilm())
report("one session, shape after shape", lambda: shared)
