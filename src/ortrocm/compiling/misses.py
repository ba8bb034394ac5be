"""Explains why a program is not in the cache, by the most similar one of its piece that is."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ortrocm.compiling.cache_folder import CacheFolder
from ortrocm.compiling.cache_key import Ingredients, format_shapes
from ortrocm.compiling.cache_notes import MALFORMED

_MOST_NOTED = 16  # for each piece


def note_stored(folder: CacheFolder, stored: Ingredients) -> None:
    noted = {**_noted(folder, stored), stored.key: _described(stored)}
    folder.notes.write(_name(stored), dict(list(noted.items())[-_MOST_NOTED:]))


def explain(folder: CacheFolder, wanted: Ingredients) -> str | None:
    """What the nearest entry has that differs. None if the cache has no program of this piece."""
    ours, candidates = _described(wanted), []
    for key, theirs in reversed(_noted(folder, wanted).items()):
        with contextlib.suppress(*MALFORMED):
            if key != wanted.key and folder.has(key):
                candidates.append(list(_differences(theirs, ours)))
    candidates.sort(key=len)
    return "; ".join(candidates[0]) if candidates else None


def _name(ingredients: Ingredients) -> str:
    return f"piece-{ingredients.variant.piece}"


def _noted(folder: CacheFolder, ingredients: Ingredients) -> dict[str, Any]:
    noted = folder.notes.read(_name(ingredients))
    return noted if isinstance(noted, dict) else {}


def _described(made: Ingredients) -> dict[str, str]:
    """Each ingredient as text, by the words that name it in a message."""
    options = [*map("=".join, made.variant.settings), *(s for s in made.steps if "=" in s)]
    return {
        "the shapes": format_shapes(made.variant.shapes),
        "the precision": made.precision or "fp32",
        "the GPU": " ".join(made.gpu),
        "MIGraphX": json.dumps(made.build),
        **{f"the option {name}": value for name, _, value in (o.partition("=") for o in options)},
        **{name: value for name, _, value in (entry.partition("=") for entry in made.variables)},
    }


def _differences(theirs: dict[str, str], ours: dict[str, str]) -> Iterator[str]:
    for name in {**ours, **theirs}:
        there, here = theirs.get(name, "unset"), ours.get(name, "unset")
        if there != here and name == "MIGraphX":
            yield "another build of MIGraphX, or of ROCm under it"
        elif there != here:
            yield f"{name} {there}, not {here}"
