"""`ortrocm bench`: the latency and throughput of one session, on any number of threads."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_SECONDS = 2
_FEWEST_RUNS, _MOST_RUNS = 10, 2000  # for each thread


def measure(run: Callable[[], Any], check: Callable[[Any], None], threads: int) -> dict[str, Any]:
    """`check` is given each thread's last outputs."""
    times: list[float] = []
    finished = threading.Event()

    def timed() -> Any:
        start = time.perf_counter()
        outputs = run()
        times.append(time.perf_counter() - start)
        return outputs

    def keep_running() -> Any:
        outputs = timed()
        while not finished.is_set():
            outputs = timed()
        return outputs

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        try:
            others = [pool.submit(keep_running) for _ in range(threads - 1)]
            last = _run_with_progress(timed)
        finally:
            finished.set()
    seconds = time.perf_counter() - start if others else sum(times)
    for outputs in (last, *(other.result() for other in others)):
        check(outputs)
    times.sort()
    latency = {f"p{p}": 1000 * times[math.ceil(len(times) * p / 100) - 1] for p in (50, 90, 99)}
    rate = len(times) / seconds
    return {"threads": threads, "runs": len(times), "latency_ms": latency, "runs_per_second": rate}


def render(timing: dict[str, Any]) -> list[str]:
    threads = f" on {timing['threads']} threads" if timing["threads"] > 1 else ""
    return [
        "latency:    " + "  ".join(f"{p} {ms:.3f} ms" for p, ms in timing["latency_ms"].items()),
        f"throughput: {timing['runs_per_second']:,.1f} runs/s over {timing['runs']} runs{threads}",
    ]


def _run_with_progress(run: Callable[[], Any]) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # The bar is drawn between runs: a thread of its own would disturb the timing.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        task, shown, runs = progress.add_task("Running", total=100), 0, 0
        start = time.perf_counter()
        while shown < 100:
            outputs, runs = run(), runs + 1
            spent = time.perf_counter() - start
            done = min(runs / _FEWEST_RUNS, max(spent / _SECONDS, runs / _MOST_RUNS))
            if int(100 * done) > shown:
                shown = int(100 * done)
                progress.update(task, completed=shown, refresh=True)
    return outputs
