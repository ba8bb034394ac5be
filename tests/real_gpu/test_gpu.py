"""For a real GPU that is otherwise idle: `nox -s hardware`. Nothing here asks the simulator.

A test of answers passes `verify=False`, or it would get the CPU's wherever MIGraphX's are wrong.
"""

import contextlib
import ctypes
import functools
import time

import numpy as np
import onnxruntime
import pytest

import ortrocm
from benchmarks.timing import duration, seconds_per_call
from ortrocm.hardware import libraries
from ortrocm.hardware.memory import SOURCES
from ortrocm.sizes import MIB, format_size
from tests.models import chain, mebibytes, minilm, rows, tokens
from tests.support import AMD, CPU, MIGRAPHX, python

pytestmark = [pytest.mark.rocm, pytest.mark.usefixtures("rocm_strict")]
# Drivers round, and HIP keeps some freed blocks for itself.
SLACK = 64 * MIB


@pytest.fixture(scope="module")
def device():
    """The default GPU, once what the libraries allocate for good has been allocated."""
    with ortrocm.InferenceSession(chain(256), require_gpu=True) as session:
        session.run(None, mebibytes(1))
        return session.plan.device


@pytest.fixture(scope="module")
def hip(device):
    return ctypes.CDLL(libraries.candidates(libraries.HIP)[0])


def used(device, source=None):
    time.sleep(0.2)  # the kernel frees in the background
    return ortrocm.memory_info(device, source=source).used


def test_devices_are_what_hip_lists(hip, note):
    predicted = python("import ortrocm; print(*(d.pci_address for d in ortrocm.devices()))")
    count, text, listed = ctypes.c_int(), ctypes.create_string_buffer(32), []
    assert hip.hipGetDeviceCount(ctypes.byref(count)) == 0
    for ordinal in range(count.value):
        assert hip.hipDeviceGetPCIBusId(text, len(text), ordinal) == 0
        listed.append(text.value.decode().lower())
    note(f"HIP lists {', '.join(listed)}")
    assert predicted.split() == listed


def test_the_sources_agree_on_an_allocation(device, hip, note):
    size, pointer, before = 512 * MIB, ctypes.c_void_p(), {}
    for source in SOURCES:
        with contextlib.suppress(ortrocm.ProbeError):
            before[source] = used(device, source)
    assert hip.hipSetDevice(device.index) == 0
    assert hip.hipMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    try:
        assert hip.hipMemset(pointer, 1, ctypes.c_size_t(size)) == 0
        growth = {source: used(device, source) - before[source] for source in before}
    finally:
        hip.hipFree(pointer)
    for source in SOURCES:
        figures = source in before and (before[source] // MIB, growth[source] // MIB)
        note(
            f"{source}: " + ("{} MiB used, then {} more".format(*figures) if figures else "silent")
        )
    assert growth
    assert growth == pytest.approx(dict.fromkeys(growth, size), abs=SLACK)


def test_a_limit_holds_and_the_session_survives_it(device, note):
    start = used(device)
    with ortrocm.InferenceSession(chain(256), memory_limit="512MiB", verify=False) as session:
        note(" ".join(str(session.plan).split()))
        assert session.plan.enforced
        with pytest.raises(ortrocm.OutOfMemoryError):
            session.run(None, mebibytes(400))
        assert session.memory_usage().peak <= 512 * MIB
        assert used(device) - start <= 512 * MIB + SLACK
        feed = rows(4, 256)
        np.testing.assert_allclose(session.run(None, feed)[0], feed["x"])


def test_the_guard_counts_what_the_gpu_shows_and_trimming_gives_it_back(device, note):
    start, held = used(device), {}
    with ortrocm.InferenceSession(chain(256)) as session:
        steps = {"run": lambda: session.run(None, mebibytes(100)), "trim": session.trim}
        for name, step in steps.items():
            step()
            held[name], seen = session.memory_usage().held, used(device) - start
            note(f"after {name}: {format_size(held[name])} counted, {seen // MIB} MiB on the GPU")
            assert seen == pytest.approx(held[name], abs=SLACK)
    assert held["trim"] <= held["run"] - 100 * MIB
    assert used(device) == pytest.approx(start, abs=SLACK)


@pytest.mark.real_kernels
def test_a_real_model_answers_as_on_the_cpu(device, note):
    feed = {**tokens(2, 32), "input_ids": np.random.default_rng(0).integers(1000, 9000, (2, 32))}
    expected = onnxruntime.InferenceSession(minilm(), providers=[CPU]).run(None, feed)[0]
    with ortrocm.InferenceSession(minilm(), verify=False) as session:
        difference = np.abs(session.run(None, feed)[0] - expected).max()
    note(f"all-MiniLM-L6-v2 differs from the CPU by at most {difference:.2g}")
    assert difference < 1e-2


def test_speed_against_stock(device, note):
    """The ratio goes in the report; what is asserted is that the two did the same work."""
    model, feed = chain(256, 4), rows(16, 256)
    stock = onnxruntime.InferenceSession(model, providers=[(AMD, {"device_id": device.index})])
    assert stock.get_providers()[0] == AMD
    with ortrocm.InferenceSession(model, verify=False) as ours:
        runs = [functools.partial(session.run, None, feed) for session in (ours, stock)]
        np.testing.assert_allclose(*(run() for run in runs), rtol=0, equal_nan=False)
        mine, theirs = seconds_per_call(*runs, calls=20)
    note(f"a run of 4 MatMuls: {duration(mine)}; stock: {duration(theirs)}; {mine / theirs:.2f}x")


@pytest.mark.real_kernels
def test_runs_leave_shared_weights_unchanged(device, note):
    """A program that wrote into a shared weight would change the answers of the others."""
    feeds = [tokens(1, length) for length in (16, 32, 64)]
    with ortrocm.InferenceSession(minilm(), memory_limit="50%", pad=False, verify=False) as session:
        first = [session.run(None, feed)[0] for feed in feeds]
        for _ in range(20):
            for feed, answer in zip(feeds, first, strict=True):
                again = session.run(None, feed)[0]
                np.testing.assert_allclose(again, answer, atol=1e-5, equal_nan=False)
        kept, held = session.compile_stats().kept, session.memory_usage().held
        note(f"{kept} programs hold {format_size(held)}")
        assert AMD != MIGRAPHX or (kept == 3 and "weights: shared" in str(session.plan))
