"""A stream of real sentences through MiniLM on the real MIGraphX: memory, compiles and time.

Stock would compile for a day, so it runs only the shape of ortrocm's last program. Programs have no
twin here, so their outputs are not computed, and the times hold no kernel's.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime

import ortrocm
from benchmarks.workloads import sentences
from ortrocm.compiling import cache_key
from ortrocm.loading.loaded_model import LoadedModel
from tests.models import minilm, tokens
from tests.simulator.driver import Driver
from tests.simulator.hosts import MIB
from tests.support import MIGRAPHX

from . import host
from .memory import host_memory

BATCHES = 2000
PICTURE = Path("build/stream.svg")  # docs/stream.svg is a copy of it.
TARGETS = {"gpu": 1.1, "host": 1.2}  # After trim(), over stock's.
LEAST_SHARED, LONGEST_KEY = 0.95, 0.2


def held():
    return {"gpu": Driver.attach().gpu.held, "host": host_memory(os.getpid())}


def serve():
    shapes, run = [], LoadedModel.run
    LoadedModel.run = lambda *call: shapes.append(call[2]["input_ids"].shape) or run(*call)
    feeds = list(sentences.minilm_feeds(BATCHES, 0))
    start = time.perf_counter()
    session = ortrocm.InferenceSession(minilm(), verify=False)
    compiles = []
    for feed in feeds:
        session.run(None, feed)
        compiles.append(session.compile_stats().compiles)
    seconds, stats, before = time.perf_counter() - start, session.compile_stats(), held()
    asked = [feed["input_ids"].shape for feed in feeds]
    changes = list(itertools.accumulate(map(tuple.__ne__, asked, asked[1:]), initial=1))
    del feeds
    session.trim()
    facts = {"counted": session.memory_usage().held}
    facts |= {"seconds": seconds, "stats": vars(stats), "changes": changes, "last": shapes[-1]}
    host.report(
        **facts, compiles=compiles, before=before, after=held(), peak=Driver.attach().gpu.peak
    )


def restart(*shape):
    """The time that a later process takes for all of a key but the model's digest."""
    spent, ingredients = [], cache_key.Variant.ingredients

    def timed(*arguments):
        start = time.thread_time()
        result = ingredients(*arguments)
        spent.append(time.thread_time() - start)
        return result

    cache_key.Variant.ingredients = timed
    session = ortrocm.InferenceSession(minilm(), verify=False)
    session.run(None, tokens(*map(int, shape)))
    facts = {"key": spent[0], "counted": session.memory_usage().held}
    host.report(**facts, compiles=session.compile_stats().compiles)


def stock(*shape):
    list(sentences.minilm_feeds(BATCHES, 0))  # The tokeniser's host memory counts on both sides.
    session = onnxruntime.InferenceSession(minilm(), providers=[MIGRAPHX])
    session.run(None, tokens(*map(int, shape)))
    host.report(**held())


def shared_bytes(cache):
    """Of the uploads that all programs have in common."""
    lists = [json.loads(path.read_text()) for path in cache.glob("*/*/uploads.json")]
    assert len(lists) > 1
    common = set.intersection(*({(size, mark) for size, mark in each if mark} for each in lists))
    return sum(size for size, _ in common)


def draw(ours, stock):
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stream"})
    figure, axes = pyplot.subplots(figsize=(7, 2.8), layout="constrained")
    batches = range(1, len(ours) + 1)
    for name, compiles, colour in (("stock", stock, "#8a8a8a"), ("ortrocm", ours, "#c8442c")):
        axes.plot(batches, compiles, color=colour, linewidth=2)
        label, end = f"{name}: {compiles[-1]:,}", (len(ours), compiles[-1])
        axes.annotate(label, end, (6, 0), textcoords="offset points", color=colour, va="center")
    axes.set(xlabel="batches of 1 to 32 sentences", ylabel="compiles so far", yscale="log")
    axes.set_title("all-MiniLM-L6-v2 on MIGraphX, over a simulated GPU", loc="left")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, metadata={"Date": None})


def main(cache):
    def report_of(*command):
        worker = host.worker_on(
            host.DEFAULT, "gpu", __spec__.name, *command, ORTROCM_CACHE_DIR=cache
        )
        return host.report_of(worker)

    ours = report_of("serve")
    later, theirs = (report_of(side, *ours["last"]) for side in ("restart", "stock"))
    draw(ours["compiles"], ours["changes"])
    stats, missed = ours["stats"], []
    print(
        f"{BATCHES:,} batches: {stats['compiles']} compiles in {stats['seconds']:.0f} s, "
        f"{stats['loads']} loads, {ours['seconds']:.0f} s in all. Stock compiles at each of the "
        f"{ours['changes'][-1]:,} changes of shape. The GPU's peak was {ours['peak'] // MIB} MiB."
    )
    for side, target in TARGETS.items():
        before, after = ours["before"][side], ours["after"][side]
        print(
            f"{side}: {before // MIB} MiB with {stats['kept']} programs, {after // MIB} after "
            f"trim(); stock {theirs[side] // MIB} for {ours['last']}: {after / theirs[side]:.2f}x"
        )
        missed += [f"{side} memory within {target}x"] * (after > target * theirs[side])
    print(
        f"without HIP's own, the GPU has {ours['counted'] // MIB} MiB after trim(), and "
        f"{later['counted'] // MIB} in a process that has run that shape alone"
    )
    share = shared_bytes(Path(cache)) / os.path.getsize(minilm())
    print(f"shared by all programs: {share:.1%} of the model's bytes")
    print(f"a later process: {later['compiles']} compiles, {later['key']:.3f} s for its first key")
    missed += [f"{LEAST_SHARED:.0%} shared"] * (share < LEAST_SHARED)
    missed += [f"a key in {LONGEST_KEY} s"] * (later["key"] > LONGEST_KEY or later["compiles"] > 0)
    print(f"Targets missed: {'; '.join(missed) or 'none'}.")
    if share < LEAST_SHARED:
        return f"The programs should share {LEAST_SHARED:.0%} of the model's bytes."
    return "The stream should take three compiles." if stats["compiles"] > 3 else None


if __name__ == "__main__":
    if sys.argv[1:]:
        {"serve": serve, "restart": restart, "stock": stock}[sys.argv[1]](*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(main(folder))
