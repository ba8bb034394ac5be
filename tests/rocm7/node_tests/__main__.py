"""Runs ONNX's node tests on the real MIGraphX, and holds the outcomes against the known ones."""

import argparse
import json
import os
import queue
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from tqdm import tqdm

from .. import host
from .cases import all_cases
from .known import Comparison
from .runner import Runner

SAMPLE = 10
LABELS = {
    "gpu": "right on the GPU",
    "cpu": "right on the CPU",
    "wrong": "wrong",
    "error": "errors",
    "crash": "crashes and hangs",
    "not simulated": "not judged, since the two targets' outputs differ in size",
}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
parser.add_argument("names", nargs="*", help="tests to run, such as 'reduce_mean_*'")
parser.add_argument(
    "--every", type=positive, metavar="N", help=f"every Nth test; {SAMPLE} if none is named"
)
parser.add_argument("--all", dest="every", action="store_const", const=1, help="as --every 1")
parser.add_argument(
    "--targets",
    choices=("both", "cpu"),
    default="both",
    help="cpu is quick, but has other faults, so it is not held against the lists",
)
parser.add_argument("--jobs", type=positive, default=len(os.sched_getaffinity(0)))
parser.add_argument(
    "--outcomes",
    type=Path,
    default=Path("build/node-tests.jsonl"),
    help="gets a line of JSON for each test; %(default)s by default",
)
parser.add_argument("--resume", action="store_true", help="keep the outcomes in that file")
parser.add_argument("--update", action="store_true", help="strike mended tests off the list")


def chosen_cases(patterns, every):
    cases = all_cases()
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            parser.error(f"No test is named {pattern!r}. Names are like {cases[0].name!r}.")
    named = [c for c in cases if any(fnmatchcase(c.name, p) for p in patterns or "*")]
    return named[:: every or (1 if patterns else SAMPLE)]


def records_of(cases, targets, jobs):
    """Yields each test's record, in order."""
    runners, idle = [Runner(host.DEFAULT, targets) for _ in range(jobs)], queue.SimpleQueue()
    for runner in runners:
        idle.put(runner)

    def record_of(case):
        runner = idle.get()
        try:
            return runner.record_of(case)
        finally:
            idle.put(runner)

    try:
        with ThreadPoolExecutor(jobs) as pool:
            yield from pool.map(record_of, cases)
    finally:
        for runner in runners:
            runner.close()


def outcomes_of(cases, arguments):
    def read():
        records = map(json.loads, arguments.outcomes.read_text().splitlines())
        return {each["name"]: each["outcome"] for each in records}

    arguments.outcomes.parent.mkdir(parents=True, exist_ok=True)
    with arguments.outcomes.open("a" if arguments.resume else "w") as file:
        done = read()
        waiting = [case for case in cases if case.name not in done]
        records = records_of(waiting, arguments.targets, arguments.jobs)
        for record in tqdm(records, total=len(waiting), disable=None):
            print(json.dumps(record), file=file, flush=True)
    done = read()
    return {case.name: done[case.name] for case in cases}


def main():
    arguments = parser.parse_args()
    if arguments.update and arguments.targets != "both":
        parser.error("The lists are of both targets, so --update cannot go with --targets cpu.")
    outcomes = outcomes_of(chosen_cases(arguments.names, arguments.every), arguments)
    counts = Counter(outcomes.values())
    judged = len(outcomes) - counts["left out"]
    print(f"Of {len(outcomes)} node tests, stock is right in {judged}, on the CPU. Of those:")
    for outcome, label in LABELS.items():
        print(f"{counts[outcome]:6} {label}")
    print(f"Each test's outcome is in {arguments.outcomes}.")
    if arguments.targets != "both":
        return None
    comparison = Comparison(outcomes)
    before = len(comparison.were_on_gpu)
    print(f"{before - len(comparison.left_gpu)} of the {before} known on the GPU are still there.")
    if arguments.update:
        comparison.update()
    return "\n".join(comparison.problems()) or None


if __name__ == "__main__":
    sys.exit(main())
