"""Reads an input's shape as people write one."""

import argparse
import re
from collections import defaultdict

from ortrocm.sizes import unquoted

_BRACKETED = re.compile(r"(?:torch\.Size)?(?:\(\[(.*)\]\)|\[(.*)\]|\((.*)\))")
_SEPARATOR = re.compile(r"\s*[xX,*\N{MULTIPLICATION SIGN}]\s*|\s+")


def parse_shape(text: str) -> tuple[str, list[int]]:
    """NAME=1x128, NAME=[1, 128], NAME=(128,), or trtexec's NAME:1x128."""

    def refuse(reason: str) -> argparse.ArgumentTypeError:
        return argparse.ArgumentTypeError(f"{text!r} {reason}. Write it like input_ids=1x128")

    # Names from TensorFlow have colons, and shapes have none.
    name, _, shape = unquoted(text).rpartition("=" if "=" in text else ":")
    if not (name := unquoted(name)):
        raise refuse("names no input")
    if "=" in name or re.search(r":[\dx]+,", name):
        raise refuse("has several inputs, and each needs a --shape of its own")
    if bracketed := _BRACKETED.fullmatch(shape := unquoted(shape)):
        shape = "".join(bracketed.groups("")).strip()
        if not shape:
            return name, []
    sizes = _SEPARATOR.split(shape.removesuffix(","))
    for size in sizes:
        if not re.fullmatch(r"[1-9](_?[0-9]){0,18}", size):
            raise refuse(f"has {size!r} for a dimension, which must be a whole number above 0")
    return name, [int(size) for size in sizes]


def in_turn(given: list[tuple[str, list[int]]]) -> list[dict[str, list[int]]]:
    """The nth shape of each input goes with the others' nth. An only one goes with all."""
    by_input = defaultdict(list)
    for name, shape in given:
        by_input[name].append(shape)
    count = max(map(len, by_input.values()), default=1)
    if uneven := [name for name, shapes in by_input.items() if len(shapes) not in (1, count)]:
        raise ValueError(
            f"--shape names {uneven[0]!r} {len(by_input[uneven[0]])} times, and another input "
            f"{count} times. Name each input once, or once for each of the {count} runs."
        )
    return [{name: s[n % len(s)] for name, s in by_input.items()} for n in range(count)]
