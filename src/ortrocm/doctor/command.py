"""`ortrocm doctor`. It is apart from the other commands, which need the extension."""

import argparse
import contextlib
import dataclasses
import json
import signal
import sys
import textwrap
from collections.abc import Iterator

from ortrocm.doctor import diagnose, progress
from ortrocm.doctor.finding import Diagnosis
from ortrocm.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also run this model, and compare it with the CPU")
    parser.add_argument("--json", action="store_true", help="print JSON")


def report(arguments: argparse.Namespace) -> int:
    if arguments.model:
        with _unwinding_on_sigterm(), progress.shown() as show:
            diagnosis = diagnose(arguments.model, show)
    else:
        diagnosis = diagnose()
    if arguments.json:
        text = json.dumps({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)}, indent=2)
    else:
        text = _render(diagnosis, arguments.model)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    sys.stdout.flush()
    return 0 if diagnosis.ok else 1


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """A cancelled job must not leave the model's compiled weights in a temporary folder."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _render(diagnosis: Diagnosis, model: str | None) -> str:
    lines = []
    for finding in diagnosis.findings:
        lines += [f"{finding.severity}: {finding.cause}", "Fix:"]
        lines += [textwrap.indent(finding.fix, "  "), ""]
    if diagnosis.nodes:
        counts = (f"{count} on {provider}" for provider, count in diagnosis.nodes.items())
        lines.append(f"Nodes: {', '.join(counts)}")
    elif model and not diagnosis.session:
        lines.append(f"{printable(model)} was not tried, since no session reaches the GPU.")
    if answers := diagnosis.answers:
        lines.append(printable(f"Answers: {answers.verdict}, on made-up inputs: {answers.reason}"))
    if diagnosis.ok and (session := diagnosis.session):
        place = f" on {session.device}" if session.device else ""
        lines.append(f"OK: ONNX Runtime {session.onnxruntime} ran {session.provider}{place}.")
    elif diagnosis.findings[0].check == "model":
        lines.append("Not OK: this model does not work on the GPU.")
    else:
        lines.append("Not OK: a session would not run on the GPU.")
    return "\n".join(map(printable, "\n".join(lines).split("\n")))
