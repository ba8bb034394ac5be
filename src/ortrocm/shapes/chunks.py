"""Pads and splits a feed to fit a program, and cuts the outputs back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from ortrocm.shapes.facts import Array
from ortrocm.shapes.proof import Axis, Proof, is_named_mask

Feed = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]  # The shape of each input.
Sizes = Mapping[str, int]  # The size of each open axis.

_LARGEST_ORDINARY = 1e6  # Its fourth power is still far from overflowing.


class PaddingFailed(Exception):
    """A padded run gave no answer that can be used. The exact shape may still work."""


class PaddingDiffered(PaddingFailed):
    """The answer is not the CPU's. The fault may lie with the padding, or with the GPU."""


class PaddingLeaked(PaddingFailed):
    """An output may hold a NaN from the padding. That lies with this feed, not with the program."""


def open_sizes(proof: Proof, shapes: Shapes) -> dict[str, int] | None:
    """None unless the shapes are those that the model declares, and no input is empty."""
    if shapes.keys() != proof.inputs.keys():
        return None
    sizes: dict[str, int] = {}
    for name, declared in proof.inputs.items():
        if len(shapes[name]) != len(declared.sizes) or 0 in shapes[name]:
            return None
        for wanted, size in zip(declared.sizes, shapes[name], strict=True):
            if size != (wanted if isinstance(wanted, int) else sizes.setdefault(wanted, size)):
                return None
    return sizes


def input_shapes(proof: Proof, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(size if isinstance(size, int) else sizes[size] for size in declared.sizes)
        for name, declared in proof.inputs.items()
    }


def has_declared_types(proof: Proof, feed: Feed) -> bool:
    return all(feed[name].dtype == declared.dtype for name, declared in proof.inputs.items())


def holds(proof: Proof, axis: Axis, feed: Feed) -> bool:
    """Whether the feed's values are of the kind that the proof assumed."""
    if axis.ordinary and not all(_is_ordinary(name, values) for name, values in feed.items()):
        return False
    if not axis.mask:
        return True
    mask = feed[axis.mask]
    first = mask.take(0, proof.inputs[axis.mask].sizes.index(axis.name))
    return bool((first == 1).all()) and _is_binary(mask)


def _is_ordinary(name: str, values: Array) -> bool:
    if is_named_mask(name):
        return _is_binary(values)
    return all(abs(float(end)) < _LARGEST_ORDINARY for end in (values.min(), values.max()))


def _is_binary(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


@dataclass(frozen=True)
class Chunk:
    """One run of a program, on all of the caller's feed or on some of its rows."""

    proof: Proof
    unpadded: Feed
    sizes: Sizes  # Those of the unpadded feed.
    program: Sizes
    output_names: Sequence[str]

    @property
    def padded_axes(self) -> tuple[str, ...]:
        return tuple(sorted(axis for axis, size in self.sizes.items() if size < self.program[axis]))

    def padded(self) -> dict[str, Array]:
        feed = dict(self.unpadded)
        for name, declared in self.proof.inputs.items():
            for place, axis in enumerate(declared.sizes):
                if isinstance(axis, str) and (live := self.sizes[axis]) < self.program[axis]:
                    # Clipping repeats the last slice.
                    indices = numpy.arange(self.program[axis])
                    feed[name] = feed[name].take(indices, place, mode="clip")
                    if name == self.proof.axes[axis].mask:
                        feed[name][_along(place, live, None)] = 0
        return feed

    def cut(self, outputs: Sequence[Array]) -> list[Array]:
        """The unpadded feed's outputs, as ONNX Runtime returns them. May raise PaddingFailed."""
        return [self._cut(*pair) for pair in zip(self.output_names, outputs, strict=True)]

    def _cut(self, name: str, output: Array) -> Array:
        live, may_leak = output, False
        for axis in self.proof.axes.values():
            size, padded = self.sizes[axis.name], self.program[axis.name]
            if size == padded and not axis.splits:
                continue
            sizes, growing, exposed = axis.outputs[name]
            sizes = sizes or (1,) * output.ndim  # MIGraphX gives a scalar a shape.
            as_proved = (
                output.size
                and output.ndim == len(sizes)
                and all(want in (None, got) for want, got in zip(sizes, output.shape, strict=True))
                and all(output.shape[place] % padded == 0 for place in growing)
            )
            if not as_proved:
                raise PaddingFailed(f"the output {name} has the unexpected shape {output.shape}")
            for place in growing:
                live = live[_along(place, 0, live.shape[place] // padded * size)]
            may_leak |= exposed
        if may_leak and not numpy.isfinite(live).all():
            raise PaddingLeaked(f"the output {name} is not finite")
        return output if live.shape == output.shape else live.copy()


def chunks(
    proof: Proof, feed: Feed, sizes: Sizes, program: Sizes, output_names: Sequence[str]
) -> Iterator[Chunk]:
    """The program may be shorter than the feed along one axis, which must be one that splits."""
    if not (axis := _split_axis(sizes, program)):
        yield Chunk(proof, feed, sizes, program, output_names)
        return
    for start in range(0, sizes[axis], program[axis]):
        stop = min(start + program[axis], sizes[axis])
        rows = {
            name: feed[name][_along(one.sizes.index(axis), start, stop)]
            for name, one in proof.inputs.items()
            if axis in one.sizes
        }
        yield Chunk(proof, {**feed, **rows}, {**sizes, axis: stop - start}, program, output_names)


def joined(
    proof: Proof, sizes: Sizes, program: Sizes, names: Sequence[str], parts: list[list[Array]]
) -> list[Array]:
    """The whole feed's outputs, from the cut outputs of its chunks."""
    if not (axis := _split_axis(sizes, program)):
        return parts[0]
    places = (proof.axes[axis].outputs[name].growing[0] for name in names)
    return [
        numpy.concatenate(pieces, place)
        for pieces, place in zip(zip(*parts, strict=True), places, strict=True)
    ]


def _split_axis(sizes: Sizes, program: Sizes) -> str | None:
    return next((axis for axis, size in sizes.items() if size > program[axis]), None)


def _along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))
