"""MIGraphX's compiles and arithmetic for streams of shapes: on stock, with pad=False, and padded.

The stand-in MIGraphX skips its arithmetic, so this counts programs and shows no speed. Stock and
pad=False would compile MiniLM for hours, so they replay the shapes on a model of one small layer.
"""

import contextlib
import functools
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto

import ortrocm
from benchmarks.workloads import networks, sentences
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.shapes.choice import Choice, Prices, Scale
from ortrocm.shapes.padder import Padder
from ortrocm.shapes.proof import prove
from tests.compiling.support import cost, slow_compiles
from tests.libraries.test_libraries import files
from tests.models import minilm
from tests.simulator.build import distribution
from tests.simulator.driver import Driver
from tests.simulator.plugin.stock import session_class
from tests.support import MIGRAPHX

BATCHES, STEADY_AFTER, ORDERS, REQUESTS, PAGES = 2000, 500, 200, 60, 6
COMPILE_SECONDS = 35  # The least that MIGraphX 7.1.1 has taken for MiniLM.
TOKEN_SECONDS = 2e-6  # This is assumed: MiniLM's arithmetic at about 10 TFLOPS.
LAYERS, WIDTH = 6, 384


def arithmetic(batch, length):
    """MiniLM's multiplications: those by weights, and those of attention."""
    return LAYERS * batch * length * (12 * WIDTH**2 + 2 * WIDTH * length)


def small_layer():
    graph = networks.Graph()
    ids = graph.input("input_ids", ["batch", "tokens"], TensorProto.INT64)
    return graph.model(graph.linear(graph.Gather(graph.weight(30522, 1), ids), 1, 8))


@contextlib.contextmanager
def shapes_run():
    """Counts the shapes that reach ONNX Runtime."""
    seen, run = Counter(), LoadedModel.run

    def counted(model, names, feed, options):
        seen[feed["input_ids"].shape] += 1
        return run(model, names, feed, options)

    LoadedModel.run = counted
    yield seen
    LoadedModel.run = run


@contextlib.contextmanager
def lifelike_compiles(folder):
    """A tighter program is earned against the time of a compile, so that time must be real."""
    done, driver = threading.Event(), Driver.attach()

    def hold(gate, count):
        while not done.wait(0.01):
            if driver.compiles > count:
                count = driver.compiles
                done.wait(COMPILE_SECONDS)
                gate.unlink()
                time.sleep(0.5)
                gate.touch()

    with slow_compiles(folder) as gate:
        (thread := threading.Thread(target=hold, args=(gate, driver.compiles))).start()
        yield
        done.set()
        thread.join()


def replay(name, session, feeds):
    def serve(part):
        for feed in part:
            session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})

    start = time.monotonic()
    with shapes_run() as seen:
        early = cost(lambda: serve(feeds[:STEADY_AFTER]))
        late = cost(lambda: serve(feeds[STEADY_AFTER:]))
    needed = sum(arithmetic(*feed["input_ids"].shape) for feed in feeds)
    done = sum(count * arithmetic(*shape) for shape, count in seen.items()) or needed
    print(
        f"  {name}: {early[0] + late[0]:,} compiles, {early[1] + late[1]:,} loads, {late[1]:,} of "
        f"them after batch {STEADY_AFTER}; {done / needed - 1:.0%} extra arithmetic; "
        f"{time.monotonic() - start:.0f} s",
        flush=True,
    )
    return seen


def stream(folder, seed):
    feeds = list(sentences.minilm_feeds(BATCHES, seed))
    shapes = {feed["input_ids"].shape for feed in feeds}
    print(f"{BATCHES:,} batches of 1 to 32 sentences, seed {seed}: {len(shapes):,} shapes")
    os.environ["ORTROCM_CACHE_DIR"] = str(folder / f"cache{seed}")
    if not seed:
        replay("stock", session_class()(small_layer(), None, [MIGRAPHX]), feeds)
        replay("pad=False", ortrocm.InferenceSession(small_layer(), pad=False), feeds)
    with ortrocm.InferenceSession(minilm()) as session, lifelike_compiles(folder):
        print(f"  its programs, and their runs: {dict(replay('padded', session, feeds))}")


def orders():
    """The choice of programs alone, with no session, for the same batches in many orders."""
    shapes = [feed["input_ids"].shape for feed in sentences.minilm_feeds(BATCHES)]
    scales = Scale(math.inf, is_batch=True, splits=True), Scale(512, is_batch=False, splits=False)
    needed, results = sum(arithmetic(*shape) for shape in shapes), []
    for seed in range(ORDERS):
        choice, runs = Choice(scales), Counter()
        for shape in random.Random(seed).sample(shapes, len(shapes)):
            program = choice.choose(shape, runs.__contains__, Prices(COMPILE_SECONDS, 0))
            choice.note_run(program, TOKEN_SECONDS * math.prod(program))
            runs[program] += math.ceil(shape[0] / program[0])
        done = sum(count * arithmetic(*program) for program, count in runs.items())
        results.append((done / needed - 1, list(runs)))
    extras, most = [extra for extra, _ in results], max(len(programs) for _, programs in results)
    print(f"{ORDERS} orders: at most {most} programs; {np.median(extras):.0%} extra in the median")
    for extra, programs in sorted(results):
        if extra > 1:
            print(f"  {extra:.0%} extra arithmetic with {programs}")


def embed(folder):
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, specific_model_path=folder, cuda=True)
    for texts in sentences.requests(REQUESTS):
        assert len(list(model.embed(texts))) == len(texts)


def fastembed(folder):
    print(f"fastembed, unchanged under `ortrocm run`: {REQUESTS} requests")
    for path in files("fastembed"):
        shutil.copy(path, folder)
    program = (sys.executable, "-m", __spec__.name, folder)
    command = (sys.executable, "-m", "ortrocm", "run", "--as-cuda", "--", *program)
    for pad in ("1", "0"):
        # Without padding each shape would leave a copy of the weights on the disk.
        cache = str(folder / "fastembed") if pad == "1" else "off"
        variables = {**os.environ, "ORTROCM_PAD": pad, "ORTROCM_CACHE_DIR": cache}
        run = functools.partial(subprocess.run, command, env=variables, check=True)
        print(f"  ORTROCM_PAD={pad}: {cost(run)[0]} compiles", flush=True)


class OnTheCpu:
    """The padder over the CPU provider. The stand-in MIGraphX cannot work out OCR's shapes."""

    def __init__(self, session):
        self.session, self.fed, self.programs = session, set(), set()
        self.padder = Padder(lambda: prove(Path(session._model_path).read_bytes()))

    def run(self, names, feed):
        self.fed.add(feed["x"].shape)
        return self.padder.run(self, names, feed, None)

    def is_loaded(self, shapes):
        return shapes["x"] in self.programs

    def prices(self):
        return Prices(COMPILE_SECONDS, 0)

    def run_exact(self, names, feed, options):
        self.programs.add(feed["x"].shape)
        return onnxruntime.InferenceSession.run(self.session, names, feed)

    def run_chunk(self, chunk, options):
        return chunk.cut(self.run_exact(chunk.output_names, chunk.padded(), options))

    def count_padded_run(self):
        pass


def rapidocr():
    import cv2
    from rapidocr import RapidOCR

    pages = [np.full((736, 736, 3), 255, np.uint8) for _ in range(PAGES)]
    for page, texts in zip(pages, sentences.requests(PAGES), strict=True):
        for line, text in enumerate(texts[:14], 1):
            words = " ".join(text.split()[: 1 + line % 4])
            cv2.putText(page, words, (9, 48 * line), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (0, 0, 0), 2)
    reader = RapidOCR(params={"Global.log_level": "error"})
    exact = [reader(page).txts for page in pages]
    stages = {
        "detector": reader.text_det,
        "classifier": reader.text_cls,
        "recogniser": reader.text_rec,
    }
    padded = {name: OnTheCpu(stage.session.session) for name, stage in stages.items()}
    for each in padded.values():
        each.session.run = each.run
    same = [reader(page).txts for page in pages] == exact
    print(f"rapidocr, on the CPU: {PAGES} pages, {sum(map(len, exact))} lines; same text: {same}")
    for name, each in padded.items():
        print(f"  {name}: {len(each.fed)} shapes, {len(each.programs)} programs")


def main(folder):
    Driver.attach().skip_arithmetic = 1
    for seed in range(3):
        stream(folder, seed)
    orders()
    fastembed(folder)
    rapidocr()


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    if sys.argv[1:]:
        embed(sys.argv[1])
    elif distribution() in ("migraphx", "plugin"):
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
    else:
        print("Skipped: this needs onnxruntime-migraphx or the plugin.")
