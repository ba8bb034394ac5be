"""What the proof knows of a tensor, in the caller's run and in the padded one.

The invariant is that the caller's tensor is the leading corner of the padded run's. That corner is
called live, and the rest is padding. Every rule keeps the invariant or refuses.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from ortrocm.shapes.bounds import ANYTHING, Bounds, DType, stored
from ortrocm.shapes.symbolic import Refused, Shape, Size, Symbolic, grows, is_positive, require

Array = numpy.ndarray[Any, Any]

INT64, BOOL = numpy.dtype("int64"), numpy.dtype("bool")
MOST_ITEMS = 32
MASK_SIZED = 1e4  # The mildest mask in use adds -10,000.
_LEAST_POSITIVE = 1e-20  # A product of smaller numbers could round to 0.


class Numbers(enum.IntFlag):
    """What all elements are in a run on an ordinary feed. `&` gives what two tensors share."""

    UNKNOWN = 0
    FINITE = 0b0001
    NON_NEGATIVE = 0b0010  # This and the next say nothing of an element that is a NaN.
    POSITIVE = 0b0110
    BINARY = 0b1011  # Each is 0 or 1.


UNKNOWN, FINITE, NON_NEGATIVE, POSITIVE, BINARY = Numbers.__members__.values()


class Ends(NamedTuple):
    """The values along one axis that grows, wherever all other axes are live."""

    first: Bounds
    padding: Bounds


@dataclass
class Facts:
    shape: Shape
    dtype: DType
    bounds: Bounds = ANYTHING  # These hold for every element, live or not.
    ends: dict[int, Ends] = field(default_factory=dict)
    counts: int | None = None  # Along this axis, each element equals its index.
    items: Array | None = None  # The elements of a short integer tensor, as sizes.
    values: Array | None = None  # The elements of a small constant.
    numbers: Numbers = FINITE  # Large weights, which are not read, are taken to be finite.
    # The next three pass from a node's inputs to its outputs.
    novel: bool = False  # The padding may be something other than copies of live elements.
    exposed: bool = False  # A live element may be a NaN that came from the padding.
    extreme: bool = False  # A number as large as a mask's may have gone into it.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def growing(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if grows(size)]

    @property
    def holds_n(self) -> bool:
        return self.items is not None and any(map(grows, self.items.flat))

    def axis(self, axis: int) -> int:
        require(-self.rank <= axis < self.rank, "it names an axis that is not there")
        return axis % self.rank

    def along(self, axis: int) -> Ends:
        return self.ends.get(axis) or Ends(self.bounds, self.bounds)

    def sizes(self) -> list[Size]:
        if self.items is None:
            raise Refused("its sizes or axes are not known before the run")
        return list(self.items.flat)

    def integers(self) -> list[int]:
        integers = [size for size in self.sizes() if isinstance(size, int)]
        require(len(integers) == len(self.sizes()), "its sizes or axes are not constant")
        return integers

    def moved(self, shape: Iterable[Size], places: Mapping[int, int]) -> "Facts":
        """The same elements in another shape. `places` says where each intact axis has gone."""
        ends = {places[axis]: ends for axis, ends in self.ends.items() if axis in places}
        counts = None if self.counts is None else places.get(self.counts)
        return Facts(tuple(shape), self.dtype, self.bounds, ends, counts)

    def require_fixed(self, axes: Iterable[int]) -> None:
        crossed = any(grows(self.shape[self.axis(axis)]) for axis in axes)
        require(not crossed, "it works across the axis")


def require_steady(*parameters: Facts | None) -> None:
    require(not any(one and one.growing for one in parameters), "the axis is in a parameter")


def of_items(items: object, dtype: DType) -> Facts:
    array = numpy.array(items, dtype=object)
    require(array.size <= MOST_ITEMS, "it makes too long a list of sizes")
    numbers = list(array.flat)
    facts = Facts(array.shape, dtype, items=array)
    if numbers and not any(isinstance(number, Symbolic) for number in numbers):
        facts.bounds = Bounds(min(numbers), max(numbers))
    if dtype == BOOL or all(map(is_positive, numbers)):
        facts.numbers = BINARY if dtype == BOOL else FINITE | POSITIVE
    return facts


def of_constant(values: Array, *, half: bool) -> Facts:
    if values.dtype.name in ("int64", "int32", "bool") and values.size <= MOST_ITEMS:
        return of_items(values.astype(object), values.dtype)
    facts = Facts(values.shape, values.dtype, values=values)
    if values.size:
        low, high = values.min().item(), values.max().item()
        if not math.isnan(low):
            facts.bounds = stored(Bounds(low, high), values.dtype, half=half)
        if not (math.isfinite(low) and math.isfinite(high)):
            facts.numbers = UNKNOWN
        elif low >= 0:
            facts.numbers |= POSITIVE if low >= _LEAST_POSITIVE else NON_NEGATIVE
    facts.extreme = values.dtype.kind == "f" and values.size > 0
    facts.extreme &= facts.bounds.magnitude >= MASK_SIZED
    return facts


def replaced(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
