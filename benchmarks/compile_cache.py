"""MIGraphX's compiles and loads, for stock and for ortrocm, and the cost of a large model's key."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import ortrocm
from benchmarks.timing import duration, seconds_per_call
from ortrocm.compiling import cache_key
from ortrocm.compiling.cache_folder import Label, open_folder
from ortrocm.settings import CacheSettings
from ortrocm.sizes import GIB, MIB, Limit, format_size
from tests.compiling.support import cost, saved, slow_compiles, times, wait_for
from tests.models import model, rows
from tests.simulator.build import distribution
from tests.simulator.driver import Driver
from tests.simulator.plugin.stock import session_class
from tests.support import MIGRAPHX

WORKERS, SHAPES, RUNS, ENTRIES = 6, 3, 60, 3000
LAYERS, WIDTH = 32, 4096  # 2 GiB


def stock_session(source):
    return session_class()(source, None, [MIGRAPHX])


MAKERS = {"stock": stock_session, "ortrocm": ortrocm.InferenceSession}
os.environ["ORTROCM_PAD"] = "0"  # This measures the cache, with a program for each shape.


def serve(maker, factor, counts):
    session = MAKERS[maker](saved(times(factor)))
    for count in counts:
        feed = rows(count)
        np.testing.assert_array_equal(session.run(None, feed)[0], factor * feed["x"])


def processes(maker, factor, count=1, counts=(1,)):
    """A compile lasts until all of them are about to make their sessions."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with slow_compiles(Path(folder)):
            command = [sys.executable, "-m", __spec__.name, maker, str(factor), folder]
            command += map(str, counts)
            started = [stack.enter_context(subprocess.Popen(command)) for _ in range(count)]
            wait_for(lambda: len(list(Path(folder).glob("*.ready"))) == count)
        assert not any(process.wait() for process in started)


def large_model(folder):
    """Its weights are in a file of their own, as ONNX demands at this size."""
    names = ["x", *(f"t{layer}" for layer in range(1, LAYERS)), "y"]
    nodes, weights, size = [], [], 4 * WIDTH * WIDTH
    with open(folder / "large.data", "wb") as file:
        for layer in range(LAYERS):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH] * 2)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "large.data", "offset": layer * size, "length": size}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            np.full(size // 4, layer, np.float32).tofile(file)
            nodes.append(
                helper.make_node("MatMul", [names[layer], weight.name], [names[layer + 1]])
            )
            weights.append(weight)
    (path := folder / "large.onnx").write_bytes(model(nodes, ["batch", WIDTH], weights))
    return path


@contextlib.contextmanager
def timed(owner, name, spent):
    function = getattr(owner, name)

    def wrapper(*arguments):
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent.append(time.thread_time() - start)

    setattr(owner, name, wrapper)
    yield
    setattr(owner, name, function)


def cost_of_a_key(folder):
    path, spent = large_model(folder), []
    os.environ["ORTROCM_CACHE_DIR"] = "off"  # the key is made all the same, for kept programs
    Driver.attach().skip_arithmetic = 1
    session, keys = ortrocm.InferenceSession(path), []
    with timed(cache_key.Pieces, "find", spent), timed(cache_key.Variant, "ingredients", spent):
        for count in (1, 2):
            session.run(None, rows(count, WIDTH))
            keys.append(sum(spent) - sum(keys))
    data, start = path.with_suffix(".data"), time.thread_time()
    with data.open("rb") as file:
        while file.read(MIB):
            pass
    reading, size = time.thread_time() - start, data.stat().st_size
    print(
        f"the key of a model of {format_size(size)}, in the page cache: {keys[0]:.2f} s "
        f"of CPU ({size / GIB / keys[0]:.1f} GiB/s), {keys[0] / reading:.1f}x reading it; "
        f"of its next shape: {duration(keys[1])}"
    )


def cost_of_a_store(root):
    def store_in(name):
        with open_folder(CacheSettings(str(root / name), Limit("limit"), named=True)) as folder:
            folder.store(os.urandom(32).hex(), label, lambda path: Path(path).write_bytes(b"0"))

    label = Label("model.onnx", {}, "gfx1030", None)
    for _ in range(ENTRIES):
        store_in("full")
    stores = (functools.partial(store_in, name) for name in ("full", "new"))
    full, new = seconds_per_call(*stores, calls=1)
    print(f"a store beside {ENTRIES:,} entries: {duration(full)}, {full / new:.2f}x one beside few")


def cost_of_a_change_of_shape():
    session, feeds = ortrocm.InferenceSession(times(9)), (rows(1), rows(2))

    def run(order):
        for index in order:
            session.run(None, feeds[index])

    run((0, 1, 0, 1))
    runs = (functools.partial(run, order) for order in ((0, 1), (0, 0)))
    changing, steady = seconds_per_call(*runs, calls=50)
    print(f"a change to a kept shape adds {duration((changing - steady) / 2)} to a run")


def main():
    alternating = [1 + run % SHAPES for run in range(RUNS)]
    cases = {
        "a first start": lambda maker: processes(maker, 2),
        "a restart": lambda maker: processes(maker, 2),
        f"{WORKERS} workers": lambda maker: processes(maker, 3, WORKERS),
        f"{RUNS} runs of {SHAPES} shapes": lambda maker: processes(maker, 4, 1, alternating),
        "the same after a restart": lambda maker: processes(maker, 4, 1, alternating),
    }
    for name, case in cases.items():
        costs = {maker: cost(functools.partial(case, maker)) for maker in MAKERS}
        figures = (f"{maker} {c} compiles, {loads} loads" for maker, (c, loads) in costs.items())
        print(f"{name}: {'; '.join(figures)}", flush=True)
    cost_of_a_change_of_shape()
    with tempfile.TemporaryDirectory() as folder:
        cost_of_a_store(Path(folder))
        cost_of_a_key(Path(folder))


onnxruntime.set_default_logger_severity(3)
if sys.argv[1:]:
    maker, factor, folder, *counts = sys.argv[1:]
    Path(folder, f"{os.getpid()}.ready").touch()
    serve(maker, int(factor), map(int, counts))
elif distribution() in ("migraphx", "plugin"):
    main()
else:
    print("Skipped: this needs onnxruntime-migraphx or the plugin.")
