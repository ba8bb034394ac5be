"""Operators that move elements without changing them."""

from dataclasses import replace

from ortrocm.shapes.bounds import hull
from ortrocm.shapes.facts import Facts, replaced, require_steady
from ortrocm.shapes.rules.registry import Step, rule
from ortrocm.shapes.rules.sizes import as_shape
from ortrocm.shapes.symbolic import (
    N,
    Refused,
    Size,
    Symbolic,
    broadcast,
    grows,
    is_positive,
    product,
    quotient,
    require,
    times,
    unknown,
)

_TO_THE_END = 2**31 - 1


@rule("Transpose", "perm")
def transpose(step: Step, x: Facts) -> Facts:
    order = step.get("perm", range(x.rank)[::-1])
    require(sorted(order) == list(range(x.rank)), "its order of axes is not valid")
    return x.moved((x.shape[old] for old in order), {old: new for new, old in enumerate(order)})


@rule("Unsqueeze", "axes")
def unsqueeze(step: Step, x: Facts, given: Facts | None = None) -> Facts:
    rank = x.rank + len(axes := step.axes(given))
    added = {axis % rank for axis in axes}
    kept = [axis for axis in range(rank) if axis not in added]
    sizes = dict(zip(kept, x.shape, strict=True))
    return x.moved((sizes.get(axis, 1) for axis in range(rank)), dict(enumerate(kept)))


@rule("Squeeze", "axes")
def squeeze(step: Step, x: Facts, given: Facts | None = None) -> Facts:
    require(axes := {x.axis(axis) for axis in step.axes(given)}, "its rank depends on the sizes")
    x.require_fixed(axes)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return x.moved((x.shape[axis] for axis in kept), {old: new for new, old in enumerate(kept)})


@rule("Reshape", "allowzero", size_inputs=[1])
def reshape(step: Step, x: Facts, given: Facts) -> Facts:
    sizes = given.sizes()
    # A size of 0 stands for the input's size at that place, so it must be known which are 0.
    require(all(size in (0, -1) or is_positive(size) for size in sizes), "a size may be zero")
    require(0 not in sizes or not step.get("allowzero"), "it makes an empty tensor")
    sizes = [times(x.shape[axis], 1) if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        others = [size for size in sizes if size != -1]
        rest = quotient(product(x.shape), product(others))
        require(rest or sum(map(grows, others)) == len(x.growing), "it divides the axis")
        sizes[sizes.index(-1)] = rest or unknown(may_be_zero=not is_positive(product(x.shape)))
    return _reshaped(x, sizes)


@rule("Flatten", "axis")
def flatten(step: Step, x: Facts) -> Facts:
    axis = step.get("axis", 1)
    return _reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _reshaped(x: Facts, sizes: list[Size]) -> Facts:
    """The padding stays padding if, in memory order, N keeps the same number of runs before it."""
    after = [(axis, s) for axis, s in enumerate(as_shape(sizes)) if isinstance(s, Symbolic)]
    after = [(axis, size) for axis, size in after if grows(size)]
    require(len(after) == len(x.growing), "it loses or repeats the axis")
    places = {}
    for old, (new, size) in zip(x.growing, after, strict=True):
        before = x.shape[old]
        runs = product([*x.shape[:old], before.outer if isinstance(before, Symbolic) else 1])
        outer = quotient(runs, product(sizes[:new]))
        if not outer or not quotient(size, times(outer, N)):
            raise Refused("it mixes the padding with live elements")
        sizes[new] = replace(size, outer=outer)
        if sizes[new] == before:
            places[old] = new
    return x.moved(sizes, places)


@rule("Expand", size_inputs=[1])
def expand(step: Step, x: Facts, sizes: Facts) -> Facts:
    shape = broadcast(x.shape, as_shape(sizes.sizes()))
    return x.moved(shape, {axis: axis + len(shape) - x.rank for axis in range(x.rank)})


@rule("Concat", "axis")
def concat(step: Step, first: Facts, *others: Facts) -> Facts:
    axis, inputs = first.axis(step.get("axis")), (first, *others)
    first.require_fixed([axis])
    alike = all((x.rank, x.growing) == (first.rank, first.growing) for x in others)
    require(alike, "the axis meets another size")
    sizes = [x.shape[axis] for x in inputs]
    fixed = [size for size in sizes if isinstance(size, int)]
    total = sum(fixed) if fixed == sizes else unknown(may_be_zero=not any(map(is_positive, sizes)))
    shape = broadcast(*(replaced(x.shape, axis, total) for x in inputs))
    return Facts(shape, first.dtype, hull(*(x.bounds for x in inputs)))


@rule("Split", "axis split num_outputs")
def split(step: Step, x: Facts, given: Facts | None = None) -> tuple[Facts, ...]:
    axis = x.axis(step.get("axis", 0))
    x.require_fixed([axis])
    sizes = (given.integers() if given else step.get("split")) or [
        quotient(x.shape[axis], step.outputs) or unknown(may_be_zero=True)
        for _ in range(step.outputs)
    ]
    return tuple(x.moved(replaced(x.shape, axis, size), _intact(x, [axis])) for size in sizes)


@rule("Slice", size_inputs=[2])
def take_slice(
    step: Step,
    x: Facts,
    starts: Facts,
    ends: Facts,
    given_axes: Facts | None = None,
    given_strides: Facts | None = None,
) -> Facts:
    count = len(starts.sizes())
    axes = [x.axis(axis) for axis in (given_axes.integers() if given_axes else range(count))]
    strides = given_strides.integers() if given_strides else [1] * count
    require(len(set(axes)) == count, "it names an axis twice")
    shape, cut, novel = list(x.shape), [], False
    for axis, start, end, stride in zip(axes, starts.sizes(), ends.sizes(), strides, strict=True):
        size = x.shape[axis]
        if grows(size) or grows(end):
            require((start, stride) == (0, 1), "it cuts the axis")
            shape[axis] = _prefix(step, size, end)
            novel |= not grows(size)
        elif (
            stride > 0 and isinstance(size, int) and isinstance(start, int) and isinstance(end, int)
        ):
            shape[axis] = len(range(size)[start:end:stride])
        else:
            has_first = start == 0 and stride > 0 and is_positive(size) and is_positive(end)
            shape[axis] = unknown(may_be_zero=not has_first)
        if shape[axis] != size:
            cut.append(axis)
    return replace(x.moved(shape, _intact(x, cut)), novel=novel)


def _prefix(step: Step, size: Size, end: Size) -> Size:
    """The size of `[:end]` of an axis, where that axis or the end grows."""
    if end == size or (isinstance(end, int) and end >= _TO_THE_END):
        return size
    step.forbid_splitting()
    if end == 1:
        return 1
    # Either a table is cut to the axis, or the axis to a fixed length that it must not pass.
    fixed = size if end == N else end if size == N else None
    if not isinstance(fixed, int) or fixed < 1:
        raise Refused("it cuts the axis")
    step.limit_to(fixed)
    return N


@rule("Gather", "axis")
def gather(step: Step, x: Facts, indices: Facts) -> Facts:
    axis = x.axis(step.get("axis", 0))
    rows = x.shape[axis]
    if grows(rows):
        require(indices.bounds.exact == 0, "it picks along the axis")
        step.forbid_splitting()
    elif indices.novel:
        # A GPU does not check an index, so one in the padding could read outside the table.
        if not isinstance(rows, int):
            raise Refused("an index in the padding could be out of range")
        if indices.counts is not None and indices.shape[indices.counts] == N:
            step.limit_to(rows)
        else:
            in_range = -rows <= indices.bounds.low and indices.bounds.high < rows
            require(in_range, "an index in the padding could be out of range")
    return Facts((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype, x.bounds)


@rule("Pad", "mode")
def pad(step: Step, x: Facts, given: Facts, value: Facts | None = None) -> Facts:
    require_steady(value)
    widths, shape = given.integers(), []
    for size, before, after in zip(x.shape, widths[: x.rank], widths[x.rank :], strict=True):
        if before or after:
            require(not grows(size), "it works across the axis")
            size = size + before + after if isinstance(size, int) else unknown(may_be_zero=True)
        shape.append(size)
    return Facts(as_shape(shape), x.dtype)


def _intact(x: Facts, changed: list[int]) -> dict[int, int]:
    return {axis: axis for axis in range(x.rank) if axis not in changed}
