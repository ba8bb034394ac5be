"""GPU and host memory on the real MIGraphX, beside stock, for one shape and for several.

GPU memory is all that the simulated kernel driver handed out, HIP's own included. Host memory is
the anonymous resident memory of the process and its children, which leaves out libraries' code and
the simulated GPU's buffers. Programs have no twin here, so their outputs are not computed.
"""

import argparse
import contextlib
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

import onnxruntime

import ortrocm
from tests.models import chain, minilm, rows, tokens
from tests.simulator.driver import Driver
from tests.simulator.hosts import HOSTS, MIB
from tests.support import MIGRAPHX

from . import host

# Each model's bytes, and its feed for a size. The chain has 64 MiB of weights, and MiniLM has 86.
WORKLOADS = {
    "matmuls": (lambda: chain(2048, 4), lambda size: rows(size, 2048)),
    "minilm": (lambda: Path(minilm()).read_bytes(), lambda size: tokens(1, size)),
}
SIZES = (16, 32, 64, 128)
SIDES = {
    "stock": onnxruntime.InferenceSession,
    "ortrocm": functools.partial(ortrocm.InferenceSession, pad=False),
}
# ortrocm keeps a program once its shape has come back. Stock holds only the latest, so further
# rounds would just repeat its compiles.
ROUNDS = {"stock": 1, "ortrocm": 3}
MOST_PER_PROGRAM = 40 * MIB  # Of the GPU, for each further kept program of the MatMuls.


def host_memory(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It may have just ended.
        own = re.findall(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for each in lists for child in each.read_text().split()]
        return 1024 * sum(map(int, own)) + sum(map(host_memory, children))
    return 0


def work(side, workload, model, shapes):
    """Runs on the simulated host."""
    driver, (_, feed_of) = Driver.attach(), WORKLOADS[workload]
    session = SIDES[side](model, providers=[MIGRAPHX])
    for size in ROUNDS[side] * SIZES[: int(shapes)]:
        session.run(None, feed_of(size))
    assert session.get_providers()[0] == MIGRAPHX
    assert driver.gpu.gemms >= ROUNDS[side] * int(shapes), "MIGraphX did not serve every run"
    host.report(
        gpu_peak=driver.gpu.peak,
        gpu_end=driver.gpu.held,
        host_end=host_memory(os.getpid()),
    )


def measure(host_name, *job):
    samples = []
    # With no twin the answers are wrong, so checking them would move the session to the CPU.
    worker = host.worker_on(host_name, "gpu", __spec__.name, "--work", *job, ORTROCM_VERIFY="0")
    seen = host.report_of(worker, lambda process: samples.append(host_memory(process.pid)))
    return {**seen, "host_peak": max(seen["host_end"], *samples)}


def main(host_name, workloads, model):
    columns = ("gpu_peak", "gpu_end", "host_peak", "host_end")
    print(f"On the simulated host {host_name}, in MiB: ortrocm / stock (ratio)\n")
    print("| Model | Shapes | GPU peak | GPU at the end | Host peak | Host at the end |")
    print("|---|---|---|---|---|---|")
    for workload in workloads:
        model.write_bytes(WORKLOADS[workload][0]())
        held = []
        for shapes in (1, len(SIZES)):
            stock, ours = (measure(host_name, side, workload, model, shapes) for side in SIDES)
            cells = [
                f"{ours[name] // MIB:,} / {stock[name] // MIB:,} ({ours[name] / stock[name]:.2f}x)"
                for name in columns
            ]
            print(f"| {workload} | {shapes} | {' | '.join(cells)} |", flush=True)
            held.append(ours["gpu_end"])
        further = (held[1] - held[0]) / (len(SIZES) - 1)
        if workload == "matmuls" and further > MOST_PER_PROGRAM:
            sys.exit(f"A further program takes {further / MIB:.1f} MiB of the GPU: too much.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", choices=HOSTS, default=host.DEFAULT, metavar="HOST")
    parser.add_argument(
        "--model", choices=WORKLOADS, action="append", help="matmuls by default; minilm is slow"
    )
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(*arguments.work)
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(arguments.host, arguments.model or ["matmuls"], Path(folder, "model.onnx"))
