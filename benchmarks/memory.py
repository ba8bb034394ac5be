"""GPU memory over three workloads, as the stand-in driver sees it. It draws docs/memory.svg."""

import functools
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
import onnxruntime

import ortrocm
from ortrocm.sizes import GIB, MIB
from tests import measure
from tests.models import WORKLOADS, workload
from tests.simulator.driver import Driver

SEEDS = 40
DRAWN = "minilm_growing"
exact_session = functools.partial(measure.stock_session, arena_extend_strategy="kSameAsRequested")
SESSIONS = {
    "stock with kSameAsRequested": (exact_session, {"color": "#c77c1e"}),
    "stock": (measure.stock_session, {"color": "#8c8c8c"}),
    "ortrocm": (ortrocm.InferenceSession, {"color": "#1f6fb2"}),
}
STYLES = {name: style for name, (_, style) in SESSIONS.items()}
STYLES["true need"] = {"color": "black", "linestyle": ":"}


def draw(series, lengths):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for name, peaks in series.items():
        label = f"{name}: {max(peaks) / MIB:,.0f} MiB"
        axes.plot(lengths, [peak / GIB for peak in peaks], label=label, **STYLES[name])
    axes.set_title("all-MiniLM-L6-v2, batch 32: the real ROCm provider on a simulated GPU", size=11)
    axes.set(xlabel="Tokens per text, growing from run to run", ylabel="GPU memory held (GiB)")
    axes.set(xticks=range(0, 513, 64), xlim=(32, 512), ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "memory.svg", metadata={"Date": None})


onnxruntime.set_default_logger_severity(3)
driver = Driver.attach()
for job_name in WORKLOADS:
    model, feeds = workload(job_name)
    series = {n: measure.peaks(driver, make, model, feeds) for n, (make, _) in SESSIONS.items()}
    series["true need"] = measure.true_needs(driver, model, feeds)
    need = max(series["true need"])
    ratios = (f"{name} {max(series[name]) / need:.2f}x" for name in SESSIONS)
    print(f"{job_name}: true need {need / MIB:.0f} MiB; {'; '.join(ratios)}")
    if job_name == DRAWN:
        draw(series, [feed["input_ids"].shape[1] for feed in feeds])

jobs = [workload("minilm_random", seed) for seed in range(SEEDS)]
needs = [measure.true_need(driver, *job) for job in jobs]
for name in ("stock", "ortrocm"):
    peaks = [max(measure.peaks(driver, SESSIONS[name][0], *job)) for job in jobs]
    ratios = [peak / need for peak, need in zip(peaks, needs, strict=True)]
    print(
        f"minilm_random, {SEEDS} seeds, {name}: median {statistics.median(ratios):.2f}x, "
        f"worst {max(ratios):.2f}x, {sum(ratio <= 1.25 for ratio in ratios)} within 1.25x"
    )
