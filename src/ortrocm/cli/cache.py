"""List the programs in MIGraphX's compile cache, or clear it."""

import argparse
import dataclasses
import datetime
import json
import os
from typing import Any

from ortrocm import settings
from ortrocm.compiling.cache_folder import FORMAT, Entry, Label, open_folder
from ortrocm.compiling.cache_key import format_shapes
from ortrocm.errors import OrtRocmError
from ortrocm.sizes import format_size
from ortrocm.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("--clear", action="store_true", help="the same as the action `clear`")
    parser.add_argument("--folder", help="a cache other than the one that sessions would use")
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    wanted, clear = settings.cache_settings({}), arguments.clear or arguments.action == "clear"
    if arguments.folder is not None:
        folder = os.path.expanduser(arguments.folder)
        if not os.path.isdir(folder):
            raise ValueError(f"--folder names {arguments.folder!r}, which is not a folder.")
        wanted = dataclasses.replace(wanted, folder=os.path.abspath(folder), named=True)
    entries, limit = _read(wanted, clear) if wanted.folder else ([], None)
    size = sum(entry.size for entry in entries)
    summary = f"{len(entries)} program{'s' * (len(entries) != 1)}, {format_size(size)}"
    if arguments.json:
        report = {"folder": wanted.folder, "format": FORMAT, "limit": limit, "size": size}
        listed = {"removed" if clear else "entries": list(map(_fields, entries))}
        print(json.dumps(report | listed, indent=2))
    elif not wanted.folder:
        print("The compile cache is turned off. ORTROCM_CACHE_DIR names its folder.")
    elif clear:
        print(f"Removed {summary}, from {printable(wanted.folder)}")
    else:
        _print_table(entries)
        bound = f" of at most {format_size(limit)}" if limit else ""
        print(f"{summary}{bound}, in {printable(wanted.folder)}")
    return 0


def _read(wanted: settings.CacheSettings, clear: bool) -> tuple[list[Entry], int | None]:
    try:
        with open_folder(wanted, create=False) as folder:
            entries = folder.clear() if clear else folder.entries()
            return entries, folder.limit(0 if clear else sum(entry.size for entry in entries))
    except FileNotFoundError:
        return [], None
    except OSError as error:
        raise OrtRocmError(f"Cannot use the cache {wanted.folder}: {error.strerror}.") from error


def _fields(entry: Entry) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(Label))
    label = dataclasses.asdict(entry.label) if entry.label else dict.fromkeys(names)
    last_used = _time(entry).isoformat(timespec="seconds")
    return {"key": entry.key, **label, "size": entry.size, "last_used": last_used}


def _print_table(entries: list[Entry]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    wrapped = (Column(header, overflow="fold") for header in ("Model", "Shapes", "Target"))
    whole = (Column(header, no_wrap=True) for header in ("Size", "Last used"))
    table = Table(*wrapped, *whole, box=None, pad_edge=False)
    for entry in entries:
        cells = ["(damaged)", "", ""]
        if label := entry.label:
            shapes = format_shapes(tuple((name, tuple(s)) for name, s in label.shapes.items()))
            cells = [label.model, shapes, f"{label.target} {label.precision or ''}".strip()]
        table.add_row(*map(printable, cells), format_size(entry.size), f"{_time(entry):%F %R}")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # one line for each entry, as grep wants
        console.width = 10_000
    if entries:
        console.print(table)


def _time(entry: Entry) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(entry.last_used).astimezone()
