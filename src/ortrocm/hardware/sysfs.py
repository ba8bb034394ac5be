"""Reads small kernel files."""

import os


def read_text(path: str) -> str:
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 65536).decode(errors="replace").strip()
    finally:
        os.close(file)


def optional_text(path: str) -> str:
    try:
        return read_text(path)
    except OSError:
        return ""


def optional_number(path: str) -> int | None:
    text = optional_text(path)
    return int(text) if text.isdecimal() else None


def properties(text: str) -> dict[str, int]:
    pairs = (line.split() for line in text.splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def numbered_folders(path: str) -> list[str]:
    try:
        names = os.listdir(path)
    except OSError:
        return []
    return [f"{path}/{name}" for name in sorted(filter(str.isdecimal, names), key=int)]
