"""Writes the commands of a fix, for a POSIX shell and this Python."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence

from ortrocm.doctor.finding import lines

SEARCH_PATH = "LD_LIBRARY_PATH"
Changes = Mapping[str, str | None]  # to the environment; None unsets a variable


def quote(text: str) -> str:
    """One word, which survives being shown on this terminal and pasted back."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if text.isprintable() and text.encode(encoding, "replace").decode(encoding) == text:
        return shlex.quote(text)
    escaped = re.sub(rb"[^\w/.]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(text))
    return f"\"$(printf '{escaped.decode()}')\""


def path(file: str) -> str:
    """A file's name as an argument, which no command takes for a flag."""
    return quote(f"./{file}" if file.startswith("-") else file)


def search_path() -> list[str]:
    return list(filter(None, os.environ.get(SEARCH_PATH, "").split(":")))


def with_folders_first(folders: Sequence[str]) -> Changes:
    return {SEARCH_PATH: ":".join([*dict.fromkeys(folders), *search_path()])}


def exports(changes: Changes) -> str:
    return lines(*(_export(name, value) for name, value in changes.items()))


def _export(name: str, value: str | None) -> str:
    if value is None:
        return f"unset {quote(name)}"
    before = os.environ.get(name)
    if before and value.endswith(f":{before}"):
        return f'export {name}={quote(value.removesuffix(before))}"${name}"'
    return f"export {name}={quote(value)}"


def pip(action: str, *arguments: str) -> str:
    """An environment that uv made has no pip."""
    python, words = quote(sys.executable), " ".join(map(quote, arguments))
    command = f"{python} -m pip {action}{' -y' * (action == 'uninstall')} {words}"
    if importlib.util.find_spec("pip"):
        return command
    if shutil.which("uv"):
        return f"uv pip {action} --python {python} {words}"
    return f"{python} -m ensurepip && {command}"


def as_root(command: str) -> str:
    """Containers run as root, and have no sudo."""
    return f"sudo {command}" if os.geteuid() else command
