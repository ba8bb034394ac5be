"""`ortrocm doctor`. It is apart from the other commands, which need the extension."""

import argparse
import dataclasses
import json
import sys
import textwrap

from ortrocm.doctor import diagnose
from ortrocm.doctor.finding import Diagnosis
from ortrocm.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also run this model, and count its nodes per provider")
    parser.add_argument("--json", action="store_true", help="print JSON")


def report(arguments: argparse.Namespace) -> int:
    diagnosis = diagnose(arguments.model)
    if arguments.json:
        text = json.dumps({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)}, indent=2)
    else:
        text = _render(diagnosis, arguments.model)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    sys.stdout.flush()
    return 0 if diagnosis.ok else 1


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
    if diagnosis.ok and (session := diagnosis.session):
        place = f" on {session.device}" if session.device else ""
        lines.append(f"OK: ONNX Runtime {session.onnxruntime} ran {session.provider}{place}.")
    elif diagnosis.findings[0].check == "model":
        lines.append("Not OK: this model did not run on the GPU.")
    else:
        lines.append("Not OK: a session would not run on the GPU.")
    return "\n".join(map(printable, "\n".join(lines).split("\n")))
