"""Explains why ortrocm's own extension cannot be imported. No other check can run without it."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any

from ortrocm.doctor import child, experiments, shell
from ortrocm.doctor.finding import ERROR, Finding, lines
from ortrocm.text import printable

SECONDS = 60


def explain(said: str) -> Finding:
    cause = f"ortrocm's extension cannot be imported: {printable(said)}"
    copies = experiments.blamed_copies(said)
    if remedy := experiments.first_that_works(experiments.with_other_copies(copies), _imports):
        return Finding("installation", ERROR, lines(cause, remedy.cause), remedy.fix)
    fix = lines(*map(experiments.conda_update, copies)) or (
        "# Install ortrocm again from its source, so that it is compiled on this machine, for "
        f"{printable(sys.executable)}."
    )
    return Finding("installation", ERROR, cause, fix)


def _imports(changes: shell.Changes) -> bool:
    return not child.call(__name__, "load", timeout=SECONDS, changes=changes).failed


def load() -> Iterator[dict[str, Any]]:
    """Runs in the child."""
    importlib.import_module("ortrocm._native")
    yield {}
