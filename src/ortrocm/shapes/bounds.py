"""Interval arithmetic that allows for rounding, down to bf16's."""

import math
from typing import Any, NamedTuple

import numpy

DType = numpy.dtype[Any]

LARGEST_HALF = 65504.0
_LARGEST_SINGLE = 3.38e38  # This also fits in bf16.


class Bounds(NamedTuple):
    """Every value lies between `low` and `high`, or is a NaN if `nan` is set."""

    low: float
    high: float
    nan: bool = False

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def exact(self) -> float | None:
        return self.low if self.low == self.high and not self.nan else None

    @property
    def is_zero_or_nan(self) -> bool:
        return self.low == self.high == 0


ANYTHING = Bounds(-math.inf, math.inf, nan=True)
ZERO, ONE, ZERO_TO_ONE = Bounds(0, 0), Bounds(1, 1), Bounds(0, 1)


def exactly(value: float) -> Bounds:
    return Bounds(value, value)


def hull(*all_bounds: Bounds) -> Bounds:
    lows, highs, nans = zip(*all_bounds, strict=True)
    return Bounds(min(lows), max(highs), any(nans))


def negate(a: Bounds) -> Bounds:
    return Bounds(-a.high, -a.low, a.nan)


def add(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(a.low + b.low, a.high + b.high, _may_give_nan(a, b))


def multiply(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
    return Bounds(min(corners), max(corners), _may_give_nan(a, b))


def divide(a: Bounds, b: Bounds) -> Bounds:
    """A GPU may multiply by a rough reciprocal, so no quotient but zero is exact."""
    if b.low <= 0 <= b.high:
        return ANYTHING
    reciprocal = Bounds(1 / b.high, 1 / b.low, _may_give_nan(b))
    return multiply(multiply(a, reciprocal), Bounds(0.99, 1.01))


def stored(bounds: Bounds, dtype: DType, *, half: bool) -> Bounds:
    """What becomes of such values in a tensor of that type. `half` narrows every float to fp16."""
    low, high, nan = bounds
    if dtype.kind == "f":
        # What is too large becomes an infinity, or the largest number where MIGraphX converts it.
        largest = LARGEST_HALF if half or dtype.itemsize == 2 else _LARGEST_SINGLE
        return Bounds(_rounded_down(low, largest), -_rounded_down(-high, largest), nan)
    if dtype.kind == "b":
        if bounds.exact == 0:
            return ZERO
        return ONE if low > 0 or high < 0 else ZERO_TO_ONE
    limits = numpy.iinfo(dtype)
    if nan or low < limits.min or high > limits.max:
        return Bounds(-math.inf, math.inf)
    return Bounds(math.floor(low), math.ceil(high))


def _rounded_down(value: float, largest: float) -> float:
    if abs(value) <= 256 and value == int(value):  # Every float type holds these exactly.
        return value
    value = min(value, largest)
    value -= abs(value) / 100 + 1e-4
    return value if value >= -largest else -math.inf


def _may_give_nan(*operands: Bounds) -> bool:
    return any(one.nan or one.magnitude == math.inf for one in operands)
