"""python -m tests.differential.soak --minutes N

Compares ortrocm with stock on new seeds, on a simulated host, until the time is up or they differ.
"""

import argparse
import math
import secrets
import sys
import time

from tests.differential.machine import HAZARDS
from tests.differential.scripts import SCRIPTS
from tests.differential.search import Search
from tests.simulator import launch
from tests.simulator.build import distribution


def parse_arguments():
    parser = argparse.ArgumentParser(description="Compare ortrocm with stock on random programs.")
    parser.add_argument("--minutes", type=float, default=5, help="start no program after this long")
    parser.add_argument("--seed", type=int, help="replay this seed, and no other")
    parser.add_argument("--examples", type=int, default=50, help="programs for each seed")
    parser.add_argument(
        "--hazards", nargs="*", choices=HAZARDS, default=HAZARDS, help="what programs may meet"
    )
    parser.add_argument(
        "--starts",
        type=int,
        default=1 if distribution() == "rocm" else 3,
        help="processes for each seed, on one compile cache; the weights change between them",
    )
    parser.add_argument(
        "--scripts", nargs="+", choices=SCRIPTS, default=(), help="run these fixed programs instead"
    )
    parser.add_argument("--shrink", action="store_true", help="shorten a program that fails")
    parser.add_argument("--keep-going", action="store_true", help="go on after a failure")
    return parser.parse_args()


def searches(arguments):
    settings = arguments.examples, arguments.hazards, arguments.shrink, arguments.starts
    if arguments.scripts:
        yield Search(0, 0, HAZARDS, scripts=arguments.scripts)
    elif arguments.seed is not None:
        yield Search(arguments.seed, *settings)
    else:
        end = time.monotonic() + 60 * arguments.minutes
        # A search that shrinks has found a failure, which the end of the time must not hide.
        deadline = math.inf if arguments.shrink else end
        while time.monotonic() < end:
            yield Search(secrets.randbits(32), *settings, deadline=deadline)


def main():
    arguments = parse_arguments()
    if reason := launch.unavailable():
        sys.exit(f"Cannot run: {reason}")
    if distribution() == "cpu":
        sys.exit("Cannot run: this needs onnxruntime-rocm, onnxruntime-migraphx or the plugin")
    reports = []
    for search in searches(arguments):
        print(search.replay, flush=True)
        reports.append(search.run(enter_host=True))
        print(f"  {reports[-1].examples} programs, {reports[-1].steps} steps", flush=True)
        if failure := reports[-1].failure:
            print(failure, flush=True)
            if not arguments.keep_going:
                break
    failures = sum(bool(report.failure) for report in reports)
    print(
        f"{distribution()}: {failures} of {len(reports)} seeds failed, "
        f"in {sum(report.examples for report in reports)} programs "
        f"and {sum(report.steps for report in reports)} steps."
    )
    return 1 if failures or not any(report.steps for report in reports) else 0


if __name__ == "__main__":
    sys.exit(main())
