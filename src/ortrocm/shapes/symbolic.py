"""Sizes that are not known until a run: products of a number and of unknowns.

The proof compares two runs: the caller's, and one in which an axis is padded. That axis has the
size N. Every other unknown is the same in both runs.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass


class Refused(Exception):
    """The proof cannot go on. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


@dataclass(frozen=True)
class Symbolic:
    factor: int
    unknowns: tuple[int, ...]  # In order. N is 0, and one that may be zero is negative.
    # A Reshape of (k, N) to (k * N) scatters the padding through k runs of the new axis.
    outer: "Size" = 1


Size = int | Symbolic
Shape = tuple[Size, ...]

N = Symbolic(1, (0,))
_MOST_UNKNOWNS = 16  # Repeated squaring would otherwise take exponential time.
_serial = itertools.count(1)


def unknown(*, may_be_zero: bool = False) -> Symbolic:
    return Symbolic(1, (-next(_serial) if may_be_zero else next(_serial),))


def grows(size: Size | None) -> bool:
    """Whether padding changes it."""
    return isinstance(size, Symbolic) and 0 in size.unknowns


def is_positive(size: Size) -> bool:
    factor, unknowns = _parts(size)
    return factor > 0 and min(unknowns, default=0) >= 0


def is_negative(size: Size) -> bool:
    """Whether it can be below zero."""
    return _parts(size)[0] < 0


def times(a: Size, b: Size) -> Size:
    (j, left), (k, right) = _parts(a), _parts(b)
    require(len(left) + len(right) <= _MOST_UNKNOWNS and abs(j * k) < 2**63, "a size is too large")
    return _size(j * k, left + right)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = times(result, size)
    return result


def quotient(a: Size, b: Size) -> Size | None:
    """None unless b divides a, whatever the unknowns are."""
    (j, left), (k, right) = _parts(a), _parts(b)
    rest = list(left)
    for one in right:
        if one not in rest:
            return None
        rest.remove(one)
    return _size(j // k, rest) if k and j % k == 0 else None


def broadcast(*shapes: Shape) -> Shape:
    """A size that grows may meet only itself and 1: any other would fit in one run at most."""
    result = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes: set[Size] = set(column) - {1} or {1}
        if len(sizes) > 1:
            require(not any(map(grows, sizes)), "the axis meets another size")
            fixed = {size for size in sizes if isinstance(size, int)}
            require(len(fixed) < 2, "its inputs' shapes do not fit")
            sizes = {*fixed} or {unknown(may_be_zero=not all(map(is_positive, sizes)))}
        result.append(sizes.pop())
    return tuple(reversed(result))


def _parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size.factor, size.unknowns) if isinstance(size, Symbolic) else (int(size), ())


def _size(factor: int, unknowns: Iterable[int]) -> Size:
    ordered = tuple(sorted(unknowns))
    return Symbolic(factor, ordered) if ordered and factor else factor
