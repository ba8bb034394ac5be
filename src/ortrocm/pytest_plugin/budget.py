"""The keywords of the `rocm` marker."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from ortrocm.pytest_plugin.usage import Usage
from ortrocm.sizes import format_size, parse_limit


@dataclass(frozen=True)
class Budget:
    max_memory: int | None
    max_compiles: int | None

    def breaches(self, usage: Usage) -> Iterator[str]:
        if self.max_memory is not None:
            if usage.peak is None:
                yield _uncounted("max_memory")
            elif usage.peak > self.max_memory:
                yield (
                    f"The test held {format_size(usage.peak)} of GPU memory at its peak, and "
                    f"max_memory is {format_size(self.max_memory)}."
                )
        if self.max_compiles is not None:
            if usage.compiles is None:
                yield _uncounted("max_compiles")
            elif usage.compiles > self.max_compiles:
                yield (
                    f"MIGraphX compiled {usage.compiles} program(s) for the test, and max_compiles "
                    f"is {self.max_compiles}. Each new input shape is a compile, unless "
                    "`ortrocm compile` or an earlier run has put it in the cache."
                )


def of(item: pytest.Item) -> Budget:
    """Each keyword comes from the closest marker that has it: the test's, class's or module's."""
    given: dict[str, object] = {}
    for marker in item.iter_markers("rocm"):
        if marker.args or marker.kwargs.keys() - {"max_memory", "max_compiles"}:
            raise TypeError(
                "The rocm marker takes only the keywords max_memory and max_compiles, and was "
                f"given {', '.join(map(repr, [*marker.args, *marker.kwargs]))}."
            )
        given = {**marker.kwargs, **given}
    return Budget(_size(given.get("max_memory")), _count(given.get("max_compiles")))


def _size(value: object) -> int | None:
    if value is None:
        return None
    limit = parse_limit(value, "max_memory")
    if limit.size is None and not limit.unlimited:
        raise ValueError(f'max_memory={value!r} must be a size, like "2GiB".')
    return limit.size


def _count(value: object) -> int | None:
    if value is None or (type(value) is int and value >= 0):
        return value
    raise ValueError(f"max_compiles={value!r} must be a whole number, 0 or more.")


def _uncounted(keyword: str) -> str:
    return (
        f"{keyword} cannot be checked, since a session ran without ortrocm's guard. Its plan says "
        "why; ORTROCM_GUARD must not be 0."
    )
