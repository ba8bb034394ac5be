"""Runs one seeded search in a process of its own, and reports on it however that process ends."""

import contextlib
import dataclasses
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.simulator import launch

HOST = "two_radeons"  # ortrocm gets the first GPU, and stock the second
ROOT = Path(__file__).parents[2]
EDITION = "DIFFERENTIAL_EDITION"  # a variable: which weights the models have in this start
NEW_EXAMPLE = "-- a new example"


@dataclasses.dataclass(frozen=True)
class Report:
    examples: int
    steps: int
    failure: str | None


@dataclasses.dataclass(frozen=True)
class Search:
    seed: int
    examples: int
    hazards: Sequence[str]
    shrink: bool = False
    starts: int = 1
    scripts: Sequence[str] = ()  # fixed programs, which then take the place of the random ones
    patience: float = 20  # the seconds for which a step may sleep before it counts as a hang
    deadline: float = math.inf  # the `time.monotonic()` after which no program begins

    @classmethod
    def from_json(cls, text):
        return cls(**json.loads(text))

    @property
    def replay(self):
        if self.scripts:
            return f"python -m tests.differential.soak --scripts {' '.join(self.scripts)}"
        return (
            f"python -m tests.differential.soak --seed {self.seed} --examples {self.examples} "
            f"--starts {self.starts} --hazards {' '.join(self.hazards)}"
        ).strip()

    def run(self, *, enter_host):
        with tempfile.NamedTemporaryFile("r") as journal:
            command = [sys.executable, "-m", "tests.differential.restarts"]
            command += [json.dumps(dataclasses.asdict(self)), journal.name]
            here = contextlib.nullcontext({"args": command})
            with launch.simulated(HOST, command) if enter_host else here as process:
                result = subprocess.run(
                    **process, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
                )
            examples = journal.read().split(f"{NEW_EXAMPLE}\n")[1:]
        steps = sum(example.count("\n") for example in examples)
        if result.returncode == 0:
            return Report(len(examples), steps, None)
        failure = (
            f"{result.stdout}\nExit status {result.returncode}, after {len(examples)} examples. "
            f"The last one:\n{''.join(examples[-1:])}\n"
            f"To replay it (--shrink looks for a shorter one):\n{self.replay}"
        )
        return Report(len(examples), steps, failure)
