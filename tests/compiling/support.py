"""Models whose answers tell their weights, and ways to see what the cache did."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ortrocm
from tests.models import model, rows
from tests.simulator.driver import Driver
from tests.support import MIGRAPHX, builds

on_migraphx = builds("migraphx", "plugin")
WIDTH = 8


def times(factor, operator="MatMul", batch="batch", width=WIDTH):
    """x @ (factor * I), or another operator on that weight."""
    weight = numpy_helper.from_array(factor * np.eye(width, dtype=np.float32), "w")
    return model([helper.make_node(operator, ["x", "w"], ["y"])], [batch, width], [weight])


def split(first, second, batch="batch"):
    """Two pieces of one size, with operators between them that only the CPU has."""
    nodes, weights = [], []

    def piece(factor, source, result):
        """The built-in provider leaves one of fewer than six nodes to the CPU."""
        names = [source, *(f"{source}{n}" for n in range(5)), result]
        for n, scale in enumerate((factor, 16, 1 / 16, 32, 1 / 128, 4)):
            weight = scale * np.eye(WIDTH, dtype=np.float32)
            weights.append(numpy_helper.from_array(weight, f"w{source}{n}"))
            nodes.append(helper.make_node("MatMul", [names[n], weights[-1].name], [names[n + 1]]))

    piece(first, "x", "a")
    nodes.append(helper.make_node("SequenceConstruct", ["a"], ["sequence"]))
    nodes.append(helper.make_node("ConcatFromSequence", ["sequence"], ["b"], axis=0))
    piece(second, "b", "y")
    whole = onnx.load_from_string(model(nodes, [batch, WIDTH], weights))
    between = helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [batch, WIDTH])
    whole.graph.value_info.append(between)
    return whole.SerializeToString()


def save_external(source, path):
    path.with_suffix(".data").unlink(missing_ok=True)  # onnx would append
    external = {"location": f"{path.stem}.data", "size_threshold": 0}
    onnx.save(onnx.load_from_string(source), path, save_as_external_data=True, **external)
    return path


@contextlib.contextmanager
def same_size_and_time(*paths):
    before = [path.stat() for path in paths]
    yield
    for path, status in zip(paths, before, strict=True):
        assert path.stat().st_size == status.st_size
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def saved(content):
    path = cache_root().parent.with_name("models") / f"{uuid.uuid4()}.onnx"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def session(source, options=None, session_options=None, **keywords):
    """Bytes are saved first, since only a file's programs go to the default folder."""
    providers = [(MIGRAPHX, options or {})]
    source = saved(source) if isinstance(source, bytes) else source
    return ortrocm.InferenceSession(source, session_options, providers, **keywords)


def cost(action):
    """The compiles and the loads that MIGraphX has made for it."""
    driver = Driver.attach()
    compiles, loads = driver.compiles, driver.loads
    action()
    return driver.compiles - compiles, driver.loads - loads


def check(running, factor, feed):
    np.testing.assert_array_equal(running.run(None, feed)[0], factor * feed["x"], strict=True)


def start(source, factor, feed=None, options=None, **keywords):
    """Makes a session and checks its answer. Returns the cost."""

    def run():
        with session(source, options, **keywords) as running:
            check(running, factor, feed or rows())

    return cost(run)


COMPILED, LOADED = (1, 0), (0, 1)


# With this variable, each program has weights of its own.
UNSHARED = {"MIGRAPHX_ENABLE_GEMM_TUNING": "1"}


def cache_root():
    return Path(os.environ["XDG_CACHE_HOME"], "ortrocm")


def stored(root=None):
    """All that is in the cache, but for its notes."""
    return sorted(p for p in (root or cache_root()).glob("migraphx-v1/*") if p.name != "notes")


def worker(code, **variables):
    """Another process, with this module's names."""
    command = [sys.executable, "-c", f"from {__name__} import *\n{code}"]
    return subprocess.Popen(command, env={**os.environ, **variables})


def finish(*workers):
    assert [process.wait(200) for process in workers] == [0] * len(workers)


@contextlib.contextmanager
def slow_compiles(folder):
    """Compiles that begin within the block, here or in a worker, last until its end."""
    gate = folder / "gate"
    gate.touch()
    os.environ["SIMULATED_COMPILE_WAITS_FOR"] = str(gate)
    try:
        yield gate
    finally:
        gate.unlink(missing_ok=True)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def warnings_in(caplog):
    """Those since the last call."""
    messages = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    caplog.clear()
    return [message for message in messages if not message.startswith("For this build")]
