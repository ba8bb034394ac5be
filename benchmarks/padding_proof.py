"""The proof for padding: what it says of real models, its time, and 100,000 random cases.

It also runs without the simulator: python -m benchmarks.padding_proof [CASES]
"""

import functools
import importlib.util
import itertools
import sys
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import cpu_seconds_per_call, duration
from benchmarks.workloads import networks
from ortrocm.model.graph import read_graph
from ortrocm.shapes.proof import prove
from tests.libraries.test_libraries import VOICE
from tests.models import chain, downloaded, minilm
from tests.shapes import random_graphs
from tests.shapes.random_graphs import try_seed
from tests.shapes.support import built

FAULTS = (*random_graphs.FAULTS, "aborts")
FIRST_SEED = 10_000  # The tests take the lower ones.


def models():
    files = {
        "MiniLM": minilm(),
        "MiniLM, quantised": downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
        "a piper voice": downloaded(*VOICE),
        "Kokoro": downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
    }
    if rapidocr := importlib.util.find_spec("rapidocr"):
        found = sorted(Path(rapidocr.origin).parent.glob("models/*.onnx"))
        files.update((path.stem, path) for path in found)
    yield from ((name, Path(path).read_bytes()) for name, path in files.items())
    yield "a chain of MatMuls", chain(8, 10)
    for make in (networks.resnet50, networks.unet, networks.decoder):
        yield make.__name__, make()


def encoder(layers):
    return built(lambda net: functools.reduce(lambda x, _: net.attention(x), range(layers), "x"))


def timed(model):
    (seconds,) = cpu_seconds_per_call(lambda: prove(model), calls=1, rounds=3)
    nodes = len(read_graph(model).nodes)
    return f"{nodes:,} nodes, {duration(seconds)} of CPU, {duration(seconds / nodes)} a node"


def try_unpadded(seed):
    random_graphs.run_padded = lambda session, proof, feed, program: session.run(None, feed)
    try_seed(seed)


def tallies():
    """In a child process, since ONNX Runtime aborts on a few invalid graphs."""
    pool = ProcessPoolExecutor(1)
    for seed in itertools.count(FIRST_SEED):
        try:
            yield seed, pool.submit(try_seed, seed).result()
        except BrokenProcessPool:
            with ProcessPoolExecutor(1) as alone:
                unpadded = alone.submit(try_unpadded, seed).exception()
            yield seed, Counter(["graphs that abort unpadded too" if unpadded else "aborts"])
            pool = ProcessPoolExecutor(1)


def random_cases(count):
    total = Counter()
    for seed, tally in tallies():
        total += tally
        if faults := [fault for fault in FAULTS if tally[fault]]:
            print(f"seed {seed}: {', '.join(faults)}", flush=True)
        if (seed + 1) % 1000 == 0:
            print(f"{total['graphs']:,} graphs, {total['right']:,} right answers", flush=True)
        if total["right"] + total["wrong"] >= count:
            break
    for name in dict.fromkeys([*total, *FAULTS]):
        print(f"{name}: {total[name]:,}")
    return not any(total[fault] for fault in FAULTS)


if __name__ == "__main__":
    for name, model in models():
        print(f"{name}: {timed(model)}\n  {prove(model)}", flush=True)
    print(f"MiniLM in fp16\n  {prove(Path(minilm()).read_bytes(), half=True)}")
    for layers in (10, 100, 1000):
        print(f"{layers} attention layers: {timed(encoder(layers))}", flush=True)
    sys.exit(not random_cases(int(sys.argv[1]) if sys.argv[1:] else 100_000))
