"""Find out why a session would not reach the GPU, and how to fix it."""

import argparse
import dataclasses
import json
import os
import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortrocm.doctor import Diagnosis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also count this model's nodes per provider")
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    from ortrocm.doctor import diagnose

    if arguments.model is not None and not os.path.isfile(arguments.model):
        raise ValueError(f"There is no model file {arguments.model!r}.")
    diagnosis = diagnose(arguments.model)
    if arguments.json:
        print(json.dumps({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)}, indent=2))
    else:
        print(_render(diagnosis, arguments.model).encode(errors="replace").decode())
    return 0 if diagnosis.ok else 1


def _render(diagnosis: "Diagnosis", model: str | None) -> str:
    lines = []
    for finding in diagnosis.findings:
        lines += [f"{finding.severity}: {finding.cause}", "Fix:"]
        lines += [textwrap.indent(finding.fix, "  "), ""]
    if diagnosis.nodes:
        counts = (f"{count} on {provider}" for provider, count in diagnosis.nodes.items())
        lines.append(f"Nodes: {', '.join(counts)}")
    elif model and not diagnosis.session:
        lines.append(f"{model} was not tried, since no session reaches the GPU.")
    if diagnosis.ok and (session := diagnosis.session):
        place = f" on {session.device}" if session.device else ""
        lines.append(f"OK: ONNX Runtime {session.onnxruntime} ran {session.provider}{place}.")
    else:
        subject = "this model" if diagnosis.findings[0].check == "model" else "a session"
        lines.append(f"Not OK: {subject} would not run on the GPU.")
    return "\n".join(lines)
