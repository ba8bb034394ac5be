"""The names of ortrocm's environment variables, and what a wrong one was meant to be."""

import re
from collections.abc import Iterable

from ortrocm.errors import warn

PREFIX = "ORTROCM_"
NAMES = (
    *("ALLOCATOR", "CACHE_DIR", "CACHE_LIMIT", "DEVICE", "GUARD", "LEDGER_DIR", "MEMORY_LIMIT"),
    *("PROCESS_LIMIT", "REQUIRE_GPU", "RESERVE", "RESERVE_TIMEOUT", "UNLOAD_AFTER", "VERIFY"),
    *("PAD", "WHILE_COMPILING"),
)
_LOOSE_PREFIX = re.compile(r"\s*ORT[_-]?ROCM[_-]*", re.IGNORECASE)
# ONNX Runtime's own, and those that Kubernetes sets for a service whose name starts like ours.
_OF_OTHERS = re.compile(r"ORT_ROCM_(TUNABLE|DISABLE|ENABLE)|.*_(SERVICE_(HOST|PORT)|PORT(_|$))")
# What people reach for that is not spelt like ours.
_SYNONYMS = {
    **dict.fromkeys(("LIMIT", "MAX_MEMORY", "VRAM", "VRAM_LIMIT"), "MEMORY_LIMIT"),
    **dict.fromkeys(("GPU", "GPU_ID"), "DEVICE"),
}
_NEAR, _SURE = 0.55, 0.9  # how alike names must be, with our prefix and with one like it

_named: set[str] = set()


def warn_of_unknown(variables: Iterable[str]) -> None:
    """Once for each."""
    for variable in filter(_LOOSE_PREFIX.match, list(variables)):
        if variable not in _named and (message := complaint(variable)):
            _named.add(variable)
            warn(message)


def complaint(variable: str) -> str | None:
    prefix = _LOOSE_PREFIX.match(variable)
    if not prefix or variable.removeprefix(PREFIX) in NAMES or _OF_OTHERS.match(variable):
        return None
    import difflib

    ours = "ORTROCM" in prefix[0].upper()
    name = variable[prefix.end() :].upper()
    name = _SYNONYMS.get(name, name) if ours else name
    if close := difflib.get_close_matches(name, NAMES, 1, _NEAR if ours else _SURE):
        return f"The variable {variable!r} is ignored. Did you mean {PREFIX}{close[0]}?"
    known = ", ".join(PREFIX + name for name in NAMES)
    return f"The variable {variable!r} is ignored. ortrocm reads {known}." if ours else None
