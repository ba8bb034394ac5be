"""Peak GPU memory over true need, and driver calls, beside stock. It draws docs/memory.svg."""

import argparse
import random
import statistics
from pathlib import Path

import onnxruntime

import ortrocm
from benchmarks import workloads
from benchmarks.workloads.footprint import footprint, true_need
from ortrocm.sizes import MIB
from tests.measure import stock_session
from tests.simulator.driver import Driver

SEEDS = (300, 301)  # the allocator was tuned on lower ones
SESSIONS = {"stock": stock_session, "ortrocm": ortrocm.InferenceSession}
# Each workload's label, and its targets: the peak over true need, the driver calls of a first
# pass, and those of a repeat.
TARGETS = {
    workloads.minilm_random: ("MiniLM, random shapes", 1.15, 3000, 50),
    workloads.minilm_growing: ("MiniLM, growing shapes", 1.15, 3000, 50),
    workloads.resnet: ("ResNet-50, random shapes", 1.15, 3000, 50),
    workloads.unet: ("U-Net, random shapes", 1.15, 3000, 50),
    workloads.matmuls_growing: ("MatMuls, growing batches", 1.15, 3000, 50),
    workloads.four_models: ("four models in turn", 1.15, 3000, 50),
    workloads.four_threads: ("four threads on MiniLM", 1.15, 3000, 200),
    workloads.long_answer: ("decoder, one long answer", 1.25, 4500, 50),
    workloads.eight_answers: ("decoder, eight answers", 1.25, 4500, 50),
    workloads.eight_answers_bound: ("decoder, cache on the GPU", 1.4, 4500, 1500),
    workloads.kept_outputs: ("32 outputs kept on the GPU", 1.25, 1000, 1000),
    workloads.value_dependent: ("need set by an input's value", 1.6, 150, 50),
    workloads.equal_weights: ("small weights, one size", 1.15, None, None),
    workloads.mixed_weights: ("small weights, mixed sizes", 1.15, None, None),
}


def measure(driver, draw_workload, seeds):
    """Prints a row of the table. Returns each session's median ratio."""
    needs, results = [], {name: [] for name in SESSIONS}
    for seed in seeds:
        workload = draw_workload(random.Random(seed))
        needs.append(true_need(workload))
        for name, make_session in SESSIONS.items():
            found = footprint(driver, make_session, workload)
            results[name].append((found.peak / needs[-1], found.first_calls, found.repeat_calls))

    label, *targets = TARGETS[draw_workload]
    medians = {name: statistics.median(row[0] for row in results[name]) for name in SESSIONS}
    worst = {name: list(map(max, zip(*results[name], strict=True))) for name in SESSIONS}
    cells = [label, f"{statistics.median(needs) / MIB:,.0f} MiB"]
    cells += [f"{medians[name]:.2f}x ({worst[name][0]:.2f}x)" for name in SESSIONS]
    cells += [f"{first:,} / {repeat:,}" for _, first, repeat in worst.values()]
    cells.append(f"{targets[0]}x" + (f"; {targets[1]:,} / {targets[2]:,}" if targets[1] else ""))
    if any(most and found > most for found, most in zip(worst["ortrocm"], targets, strict=True)):
        cells[-1] += ", MISSED"
    print(f"| {' | '.join(cells)} |", flush=True)
    return medians


def draw(medians, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 5.6), layout="constrained")
    series = (("stock", "stock ONNX Runtime", "#a6a6a6", -0.2), ("ortrocm",) * 2 + ("#1f6fb2", 0.2))
    for name, label, color, shift in series:
        places = [row + shift for row in range(len(medians))]
        ratios = [row[name] for row in medians.values()]
        bars = axes.barh(places, ratios, 0.4, color=color, label=label)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linestyle=":", linewidth=1, label="true need")
    axes.set_yticks(range(len(medians)), list(medians))
    axes.set(xlabel="Peak GPU memory held, over true need", ylim=(len(medians) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:.0f}x")
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.suptitle("The real ROCm provider on a simulated GPU, not on AMD hardware", size=11)
    figure.savefig(path, metadata={"Date": None})


def main():
    by_name = {workload.__name__: workload for workload in TARGETS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=by_name, metavar="WORKLOAD")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="SEED")
    arguments = parser.parse_args()

    onnxruntime.set_default_logger_severity(3)
    driver = Driver.attach()
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    print("| Workload | True need | Stock | ortrocm | Stock's calls | ortrocm's calls | Target |")
    print("|---" * 7 + "|")
    chosen = [by_name[name] for name in arguments.only or by_name]
    medians = {TARGETS[each][0]: measure(driver, each, arguments.seeds or SEEDS) for each in chosen}
    if not (arguments.only or arguments.seeds):
        draw(medians, Path(__file__).parents[1] / "docs" / "memory.svg")


if __name__ == "__main__":
    main()
