"""`ortrocm bench --all-gpus`: a pool's throughput, against its first GPU's alone."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

_SECONDS = 2


def measure(pool: Any, feed: dict[str, Any], check: Callable[[Any], None]) -> dict[str, Any]:
    workers = pool._workers
    for worker in workers:  # not timed: it allocates, and MIGraphX compiles
        check(worker.session.run(None, feed))

    start, runs = time.perf_counter(), 0
    while time.perf_counter() - start < _SECONDS:
        workers[0].session.run(None, feed)
        runs += 1
    alone = runs / (time.perf_counter() - start)

    start = time.perf_counter()
    deadline = start + _SECONDS
    feeds = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.repeat(feed))
    runs = sum(1 for _ in pool.map(None, feeds))
    seconds = time.perf_counter() - start
    gpus = [
        {
            "device": (device := worker.session.plan.device) and dataclasses.asdict(device),
            "runs": worker.completed,
            "runs_per_second": worker.completed / seconds,
        }
        for worker in workers
    ]
    return {
        "gpus": gpus,
        "runs": runs,
        "runs_per_second": runs / seconds,
        "one_gpu_runs_per_second": alone,
        "scaling": runs / seconds / alone,
    }


def render(report: dict[str, Any]) -> list[str]:
    names = [f"GPU {gpu['device']['index']}" if gpu["device"] else "CPU" for gpu in report["gpus"]]
    rows = [*zip(names, report["gpus"], strict=True), ("total", report)]
    alone = f"{names[0]} alone ({report['one_gpu_runs_per_second']:,.1f} runs/s)"
    return [
        *(f"{name + ':':<12}{row['runs_per_second']:,.1f} runs/s" for name, row in rows),
        f"scaling:    {report['scaling']:.2f}x {alone}",
    ]
