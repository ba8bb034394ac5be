"""Show each AMD GPU and its memory.

It reads sysfs, so that watching does not itself take memory on every GPU.
"""

import argparse
import dataclasses
import json
import time
from typing import TYPE_CHECKING, Any

from ortrocm.errors import ProbeError
from ortrocm.hardware.discovery import Gpu, survey
from ortrocm.hardware.memory import quiet_memory_info
from ortrocm.sharing.claim import Claim, describe
from ortrocm.sharing.ledger import current_claims
from ortrocm.sizes import format_size

if TYPE_CHECKING:
    from rich.console import RenderableType

_BAR_WIDTH = 10
_WATCH_SECONDS = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each")
    parser.add_argument("--watch", action="store_true", help="refresh each second until Ctrl-C")


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    console = Console(markup=False, highlight=False)
    if arguments.watch and console.is_terminal and not arguments.json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(_render(_report()), refresh=True)
                time.sleep(_WATCH_SECONDS)
    while True:
        if arguments.json:
            print(json.dumps(_report(), indent=None if arguments.watch else 2), flush=True)
        else:
            console.print(_render(_report()))
        if not arguments.watch:
            return 0
        time.sleep(_WATCH_SECONDS)


def _report() -> dict[str, Any]:
    found = survey(refresh=True)
    hidden = [
        {"pci_address": node.pci_address, "uuid": node.uuid, "name": node.name, "reason": reason}
        for node, reason in found.hidden
    ]
    claims, problems = current_claims()
    entries = [_entry(gpu, claims) for gpu in found.gpus]
    return {"devices": entries, "hidden": hidden, "remarks": [*found.remarks, *problems]}


def _entry(gpu: Gpu, claims: list[Claim]) -> dict[str, Any]:
    entry = {**dataclasses.asdict(gpu.device), "memory": None, "error": None}
    entry["claims"] = [
        {"pid": claim.pid, "program": claim.program, "reserved": claim.booked, "held": claim.held}
        for claim in sorted(claims, key=lambda claim: claim.pid)
        if claim.gpu == gpu.key
    ]
    try:
        entry["memory"] = dataclasses.asdict(quiet_memory_info(gpu))
    except ProbeError as error:
        entry["error"] = str(error)
    return entry


def _render(report: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    headers = ("GPU", "Name", "Arch", "PCI address", "Used", "Free", "Total")
    columns = (Column(header, no_wrap=header != "Name") for header in headers)
    table = Table(*columns, box=None, pad_edge=False)
    lines = [] if report["devices"] else ["No usable AMD GPU."]
    for entry in report["devices"]:
        figures: list[Text | str] = ["unreadable", "", ""]
        if memory := entry["memory"]:
            filled = round(_BAR_WIDTH * memory["used"] / memory["total"])
            bar = Text.assemble(("█" * filled, "cyan"), ("░" * (_BAR_WIDTH - filled), "dim"))
            figures = [bar, format_size(memory["free"]), format_size(memory["total"])]
        else:
            lines.append(entry["error"])
        lines += [f"GPU {entry['index']}: {describe(**claim)}" for claim in entry["claims"]]
        name = entry["name"] + " (integrated)" * entry["integrated"]
        table.add_row(str(entry["index"]), name, entry["arch"], entry["pci_address"], *figures)
    lines += [f"{gpu['name']} at {gpu['pci_address']}: {gpu['reason']}" for gpu in report["hidden"]]
    return Group(*[table] * bool(report["devices"]), *lines, *report["remarks"])
