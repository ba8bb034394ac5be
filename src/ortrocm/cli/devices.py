"""Show each AMD GPU, its memory, and the models on it.

It reads sysfs, so that watching does not itself take memory on every GPU.
"""

import argparse
import dataclasses
import json
import time
from typing import TYPE_CHECKING, Any

from ortrocm.errors import ProbeError
from ortrocm.hardware.discovery import Gpu, Survey, survey
from ortrocm.hardware.memory import quiet_memory_info
from ortrocm.sharing.claim import Claim, describe, folded
from ortrocm.sharing.ledger import current_claims, current_models
from ortrocm.sharing.listing import Model, label
from ortrocm.sizes import format_size
from ortrocm.text import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_BAR_WIDTH = 10
_WATCH_SECONDS = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each")
    parser.add_argument("--watch", action="store_true", help="refresh each second until Ctrl-C")


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    console = Console(markup=False, highlight=False, emoji=False)
    found = survey(refresh=True)
    if arguments.watch and console.is_terminal and not arguments.json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(_render(_report(found), console), refresh=True)
                time.sleep(_WATCH_SECONDS)
    while True:
        if arguments.json:
            print(json.dumps(_report(found), indent=None if arguments.watch else 2), flush=True)
        else:
            console.print(_render(_report(found), console))
        if not arguments.watch:
            return 0
        time.sleep(_WATCH_SECONDS)


def _report(found: Survey) -> dict[str, Any]:
    hidden = [
        {"pci_address": node.pci_address, "uuid": node.uuid, "name": node.name, "reason": reason}
        for node, reason in found.hidden
    ]
    claims, problems = current_claims()
    models = current_models()
    entries = [_entry(gpu, claims, models) for gpu in found.gpus]
    return {"devices": entries, "hidden": hidden, "remarks": [*found.remarks, *problems]}


def _entry(gpu: Gpu, claims: list[Claim], models: list[Model]) -> dict[str, Any]:
    entry = {**dataclasses.asdict(gpu.device), "memory": None, "error": None}
    own = folded([claim for claim in claims if claim.gpu == gpu.key])
    entry["claims"] = [
        {"pid": claim.pid, "program": claim.program, "reserved": claim.booked, "held": claim.held}
        for claim in sorted(own, key=lambda claim: (claim.pid, claim.booked))
    ]
    entry["models"] = [
        {
            "pid": model.pid,
            "program": model.program,
            "session": model.row.serial,
            "name": model.row.name,
            "held": model.held,
            "limit": model.limit,
            "loaded": model.row.loaded,
        }
        for model in models
        if model.gpu == gpu.key
    ]
    try:
        entry["memory"] = dataclasses.asdict(quiet_memory_info(gpu))
    except ProbeError as error:
        entry["error"] = str(error)
    return entry


def _render(report: dict[str, Any], console: "Console") -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    def text(line: str) -> Text:
        """Whatever a name holds, the terminal shows it and does not act on it."""
        encoded = printable(line).encode(console.encoding, "backslashreplace")
        return Text(encoded.decode(console.encoding))

    def table(*headers: str) -> Table:
        # Rich's mark for a cell that it cuts short is not ASCII, and would hide part of a name.
        columns = (
            Column(header, no_wrap=header not in ("Name", "Program", "Model"), overflow="fold")
            for header in headers
        )
        return Table(*columns, box=None, pad_edge=False)

    gpus = table("GPU", "Name", "Arch", "PCI address", "Used", "Free", "Total")
    models = table("GPU", "PID", "Program", "Model", "Held", "Limit", "State")
    full, empty = "#." if console.options.ascii_only else "█░"
    lines = [] if report["devices"] else ["No usable AMD GPU."]
    for entry in report["devices"]:
        index, figures = str(entry["index"]), [Text("unreadable")]
        if memory := entry["memory"]:
            filled = round(_BAR_WIDTH * memory["used"] / memory["total"])
            bar = Text.assemble((full * filled, "cyan"), (empty * (_BAR_WIDTH - filled), "dim"))
            figures = [bar, Text(format_size(memory["free"])), Text(format_size(memory["total"]))]
        else:
            lines += entry["error"].splitlines()
        lines += [f"GPU {index}: {describe(**claim)}" for claim in entry["claims"]]
        name = entry["name"] + " (integrated)" * entry["integrated"]
        gpus.add_row(*map(text, (index, name, entry["arch"], entry["pci_address"])), *figures)
        for model in entry["models"]:
            models.add_row(*map(text, (index, *_cells(model))))
    lines += [f"{gpu['name']} at {gpu['pci_address']}: {gpu['reason']}" for gpu in report["hidden"]]
    lines += [line for remark in report["remarks"] for line in remark.splitlines()]
    shown: list[RenderableType] = [gpus] if gpus.rows else []
    shown += ["", models, ""] if models.rows else []
    return Group(*shown, *map(text, lines))


def _cells(model: dict[str, Any]) -> tuple[str, ...]:
    return (
        str(model["pid"]),
        model["program"],
        label(model["name"], model["session"]),
        "not counted" if model["held"] is None else format_size(model["held"]),
        format_size(model["limit"]) if model["limit"] else "none",
        "loaded" if model["loaded"] else "unloaded",
    )
