"""Reports what the tests used: in JUnit properties, the terminal and GitHub's job summary.

The figures travel as a report's `user_properties`, which pytest-xdist sends to its controller.
"""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ortrocm.pytest_plugin.usage import Usage
from ortrocm.sizes import MIB, format_size
from ortrocm.text import printable

_PROPERTIES = ("rocm_gpu", "rocm_peak_memory", "rocm_compiles")
_NO_GPU, _UNKNOWN = "none", "unknown"
# GitHub drops a step's whole summary if it is over 1 MiB, and other commands may add to it.
_MOST_BYTES = MIB // 4
_MOST_NAMED = 20


@dataclass(frozen=True)
class Row:
    test: str
    outcome: str
    gpu: str
    peak: int | str
    compiles: int | str


def record(item: pytest.Item, usage: Usage) -> None:
    """It replaces the figures of an earlier try, for plugins that run a failed test again."""
    gpus = ", ".join(map(str, usage.devices)) or _NO_GPU
    figures = (_UNKNOWN if figure is None else figure for figure in (usage.peak, usage.compiles))
    others = [each for each in item.user_properties if each[0] not in _PROPERTIES]
    item.user_properties[:] = [*others, *zip(_PROPERTIES, (gpus, *figures), strict=True)]


class Summary:
    """A pytest plugin, for the one process that receives every report."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, object], Row] = {}
        self._problem = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        found: dict[str, Any] = {k: v for k, v in report.user_properties if k in _PROPERTIES}
        if len(found) < len(_PROPERTIES):
            return
        key = report.nodeid, getattr(report, "worker_id", None)  # --dist=each repeats every test
        if report.when != "teardown":
            self._rows[key] = Row(
                report.nodeid, report.outcome, *map(found.__getitem__, _PROPERTIES)
            )
        elif report.failed and key in self._rows:
            self._rows[key] = replace(self._rows[key], outcome="failed")

    def pytest_sessionfinish(self) -> None:
        if self._rows and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
            try:
                with open(path, "a", encoding="utf-8") as page:
                    page.write(markdown(list(self._rows.values())))
            except OSError as error:
                self._problem = f"Cannot write the GPU table to GITHUB_STEP_SUMMARY: {error}"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = [self._problem] if self._problem else []
        if idle := _passed_without_gpu(list(self._rows.values())):
            lines.append(_nothing_ran(len(idle)))
            lines += [f"  {printable(row.test)}" for row in idle[:_MOST_NAMED]]
            lines += [f"  and {len(idle) - _MOST_NAMED} more"] * (len(idle) > _MOST_NAMED)
        if lines:
            terminalreporter.section("ortrocm", yellow=True)
            terminalreporter.write_line("\n".join(lines))


def markdown(rows: list[Row]) -> str:
    """Failures come first, and then the tests that held the most."""
    lines = ["", "", "### Tests on the GPU", ""]
    if idle := _passed_without_gpu(rows):
        lines += [_nothing_ran(len(idle)), ""]
    lines += ["| Test | Outcome | GPU | Peak memory | Compiles |", "|---|---|---|--:|--:|"]
    room = _MOST_BYTES
    for shown, row in enumerate(sorted(rows, key=_rank)):
        peak = format_size(row.peak) if isinstance(row.peak, int) else row.peak
        line = f"| {_code(row.test)} | {row.outcome} | {_code(row.gpu)} | {peak} | {row.compiles} |"
        if (room := room - len(line.encode())) < 0:
            lines += ["", f"{len(rows) - shown} more are left out. The JUnit report has them all."]
            break
        lines.append(line)
    return "\n".join([*lines, "", ""])


def _rank(row: Row) -> tuple[bool, int, str]:
    return row.outcome != "failed", -row.peak if isinstance(row.peak, int) else 0, row.test


def _passed_without_gpu(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.outcome == "passed" and row.gpu == _NO_GPU]


def _nothing_ran(count: int) -> str:
    return (
        f"Nothing ran on the GPU in {count} test(s) that passed, as far as ortrocm's sessions in "
        "the test's own process go."
    )


def _code(text: str) -> str:
    """In a code span GitHub obeys no markup, mention or link. A table still splits it at a bar."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    escaped = printable(text).replace("|", r"\|")
    return f"{fence} {escaped} {fence}"
