"""What a session and the guard add to stock ONNX Runtime, on the host side."""

import functools

import onnxruntime

import ortrocm
from benchmarks.timing import duration, seconds_per_call
from tests.measure import inside, stock_session
from tests.models import chain, minilm, rows
from tests.simulator import clients
from tests.simulator.driver import Driver

CHURN = 20_000


def compare(name, ours, stock, **repeats):
    slow, fast = seconds_per_call(ours, stock, **repeats)
    print(f"{name}: {duration(slow)}; stock: {duration(fast)}; {slow / fast:.2f}x")


def added_per_allocation(name, session):
    """MIOpen's stand-in is guarded and the framework's is not; they are the same code."""
    churns = [
        functools.partial(clients.client(library).client_churn, CHURN)
        for library in ("libMIOpen.so.1", "libframework.so")
    ]
    guarded, bare = inside(session, lambda: seconds_per_call(*churns, calls=1))
    print(f"{name}: {duration((guarded - bare) / CHURN)} added to a hipMalloc and its hipFree")


onnxruntime.set_default_logger_severity(3)
driver = Driver.attach()
driver.skip_arithmetic = 1
makers = (ortrocm.InferenceSession, stock_session)
compare("creating MiniLM", *(functools.partial(make, minilm()) for make in makers), calls=1)
for name, outputs in (("run, one node", None), ("the same, with its output named", ["y"])):
    runs = (functools.partial(make(chain()).run, outputs, rows()) for make in makers)
    compare(name, *runs, calls=500, rounds=201)

for name, reserve in (("guard", False), ("guard, with a reservation", True)):
    session = ortrocm.InferenceSession(chain(256), memory_limit="1GiB", reserve=reserve)
    session.run(None, rows(1, 256))
    driver.bare_allocations = 1
    added_per_allocation(name, session)
    driver.bare_allocations = 0
    session.close()
