"""Serves 24 models, a few of them popular, on a GPU with room for six."""

import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import ortrocm
from ortrocm.sizes import MIB
from tests.differential.models import shifting
from tests.measure import stock_session
from tests.runs import leave_free, start_hip
from tests.simulator.driver import Driver

MODELS, ROOM_FOR, REQUESTS, WIDTH = 24, 6, 400, 2048
X = np.arange(WIDTH, dtype=np.float32)[None]


def serve(make_session, paths, requests, *, keep):
    """Failures, loads and peak memory. A model is loaded when it is first asked for."""
    sessions, failures, loads = {}, 0, 0
    driver.gpu.reset_peaks()
    for number in requests:
        try:
            if number not in sessions:
                sessions[number] = make_session(paths[number])
                loads += 1
            answer = sessions[number].run(None, {"x": X})[0]
        except Exception:
            failures += 1
        else:
            assert np.array_equal(answer, np.roll(X, number, 1))
        if not keep:
            sessions.clear()
    return failures, loads + sum(map(reloads, sessions.values())), driver.gpu.allocated_peak


def reloads(session):
    ours = isinstance(session, ortrocm.InferenceSession)
    return session._lifecycle.owner._recipe.loads - 1 if ours else 0


def footprint(path):
    """Of one model that has run: its weights and its tensors."""
    with ortrocm.InferenceSession(path) as session:
        session.run(None, {"x": X})
        return session.memory_usage().held


onnxruntime.set_default_logger_severity(4)
warnings.filterwarnings("ignore", "Models are being loaded over and over")
driver = Driver.attach()
driver.handle_workspace = 0  # stock ends the process when a BLAS handle is refused its workspace
start_hip()
zipf = [1 / rank**1.5 for rank in range(1, MODELS + 1)]
requests = random.Random(0).choices(range(MODELS), zipf, k=REQUESTS)

with tempfile.TemporaryDirectory() as folder:
    paths = [Path(folder, f"{number}.onnx") for number in range(MODELS)]
    for number, path in enumerate(paths):
        path.write_bytes(shifting(number, width=WIDTH))
    size = footprint(paths[0])
    leave_free(driver, int((ROOM_FOR + 0.9) * size))
    print(f"{REQUESTS} requests for {len(set(requests))} models of {size / MIB:.0f} MiB each")
    for name, make, keep in (
        ("stock", stock_session, True),
        ("stock, a session for each request", stock_session, False),
        ("ortrocm", ortrocm.InferenceSession, True),
    ):
        failures, loads, peak = serve(make, paths, requests, keep=keep)
        print(f"{name}: {failures} failed, {loads} loads, peak {peak / MIB:.0f} MiB")
