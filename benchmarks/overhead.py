"""What a session adds to stock ONNX Runtime, in the CPU time of the thread that calls it."""

import functools

import onnxruntime

import ortrocm
from benchmarks.timing import cpu_seconds_per_call, duration
from tests.measure import inside
from tests.models import chain, minilm, rows, tokens
from tests.simulator import clients
from tests.simulator.build import distribution
from tests.simulator.driver import Driver

PROVIDER = {"rocm": "ROCMExecutionProvider", "migraphx": "MIGraphXExecutionProvider"}
CHURN = 5_000


def stock_session(model):
    return onnxruntime.InferenceSession(model, providers=[PROVIDER[distribution()]])


def compare(name, functions, target, **repeats):
    ours, stock = cpu_seconds_per_call(*functions, **repeats)
    verdict = f"; target {target}x{', MISSED' * (ours / stock > target)}" if target else ""
    print(f"{name}: {duration(ours)}; stock: {duration(stock)}; {ours / stock:.2f}x{verdict}")


def added_per_allocation(name, session):
    """MIOpen's stand-in is guarded and the framework's is not; they are the same code."""
    churns = [
        functools.partial(clients.client(library).client_churn, CHURN)
        for library in ("libMIOpen.so.1", "libframework.so")
    ]
    guarded, bare = inside(session, lambda: cpu_seconds_per_call(*churns, calls=1, rounds=3))
    print(f"{name}: {duration((guarded - bare) / CHURN)} added to a hipMalloc and its hipFree")


onnxruntime.set_default_logger_severity(3)
driver = Driver.attach()
driver.skip_arithmetic = 1
makers = (ortrocm.InferenceSession, stock_session)
for name, model, outputs, feed, target, calls in (
    ("run, one node", chain(), None, rows(), 1.35, 100),
    ("the same, with its output named", chain(), ["y"], rows(), 1.35, 100),
    ("run, MiniLM", minilm(), None, tokens(1, 128), 1.3, 10),
):
    runs = [functools.partial(make(model).run, outputs, feed) for make in makers]
    compare(name, runs, target, calls=calls, rounds=151)

for name, reserve in (("guard", False), ("guard, with a reservation", True)):
    session = ortrocm.InferenceSession(chain(256), memory_limit="1GiB", reserve=reserve)
    session.run(None, rows(1, 256))
    driver.bare_allocations = 1
    added_per_allocation(name, session)
    driver.bare_allocations = 0
    session.close()
