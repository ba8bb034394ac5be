"""Operators that read shapes, compute with them, or make a tensor from one."""

from dataclasses import replace

import numpy

from ortrocm.model.graph import DTYPES
from ortrocm.shapes.facts import BOOL, INT64, MOST_ITEMS, Array, Facts, of_constant, of_items
from ortrocm.shapes.rules.registry import Step, rule
from ortrocm.shapes.symbolic import (
    N,
    Shape,
    Size,
    grows,
    is_negative,
    is_positive,
    quotient,
    require,
    times,
    unknown,
)

_INT32 = range(-(2**31), 2**31)


def as_shape(sizes: list[Size]) -> Shape:
    require(not any(map(is_negative, sizes)), "a size is negative")
    require(not any(grows(quotient(size, N)) for size in sizes), "it squares the axis")
    return tuple(sizes)


@rule("Shape", "start end", size_inputs=[0])
def shape_of(step: Step, x: Facts) -> Facts:
    sizes = x.shape[step.get("start", 0) : step.get("end")]
    return of_items([times(size, 1) for size in sizes], INT64)  # A mere number has no `outer`.


@rule("ConstantOfShape", "value", size_inputs=[0])
def constant_of_shape(step: Step, sizes: Facts) -> Facts:
    shape = as_shape(sizes.sizes())
    value = step.get("value").values if step.get("value") else numpy.zeros(1, "float32")
    if len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= MOST_ITEMS:
        return of_constant(value.reshape(1).repeat(shape[0]), half=step.half)
    return replace(of_constant(value, half=step.half), shape=shape, items=None, values=None)


@rule("Range", size_inputs=[1])
def count(step: Step, start: Facts, limit: Facts, delta: Facts) -> Facts:
    require(not (start.growing or limit.growing or delta.growing), "the axis is in a parameter")
    if limit.items is None or (start.bounds.exact, delta.bounds.exact) != (0, 1):
        require(not limit.holds_n, "it does not count from 0 in steps of 1")
        return Facts((unknown(may_be_zero=True),), start.dtype)
    (size,) = as_shape(limit.sizes())
    if not grows(size):
        return Facts((size,), start.dtype)
    step.forbid_splitting()
    return Facts((size,), start.dtype, counts=0, novel=True)


def fold(step: Step, inputs: list[Facts | None]) -> Facts | None:
    """Works a node out in full, if its inputs are all short integer tensors and it is simple."""
    known = [one for one in inputs if one and one.items is not None]
    if not known or len(known) < len(inputs):
        return None
    arrays = [one.items for one in known if one.items is not None]
    dtype = known[0].dtype
    match step.operator:
        case "Cast":
            dtype = DTYPES[step.get("to")]
            fits = all(not isinstance(item, int) or item in _INT32 for item in arrays[0].flat)
            result = arrays[0] if fits and dtype.name in ("int32", "int64") else None
        case "Concat":
            result = numpy.concatenate(arrays, step.get("axis"))
        case "Where":
            result, dtype = numpy.where(arrays[0].astype(bool), *arrays[1:]), known[1].dtype
        case "Add" | "Sub" | "Mul" | "Div" | "Equal":
            combine = numpy.frompyfunc(lambda a, b: _combine(step.operator, a, b), 2, 1)
            result = numpy.array(combine(*arrays), dtype=object)
            result = None if any(item is None for item in result.flat) else result
            dtype = BOOL if step.operator == "Equal" else dtype
        case _:
            is_constant = all(isinstance(item, int) for array in arrays[1:] for item in array.flat)
            result = _rearranged(step, *arrays) if is_constant else None
    return None if result is None or numpy.size(result) > MOST_ITEMS else of_items(result, dtype)


def _rearranged(step: Step, items: Array, *parameters: Array) -> Array | None:
    lists = [list(parameter.flat) for parameter in parameters]
    axes = tuple(lists[0] if lists else step.get("axes", ()))
    match step.operator:
        case "Identity":
            return items
        case "Gather":
            return numpy.array(items.take(parameters[0].astype(int), step.get("axis", 0)), object)
        case "Unsqueeze":
            return numpy.expand_dims(items, axes)
        case "Squeeze" if axes or not (lists or step.attributes):
            return items.squeeze(axes or None)
        case "Reshape" if 0 not in lists[0]:
            return items.reshape(lists[0])
        case "Slice" if items.ndim == 1 and lists and lists[3:] in ([], [[1]]):
            ((start,), (end,)) = lists[:2]
            return items[start:end]
    return None


def _combine(operator: str, a: Size, b: Size) -> Size | None:
    """None if the result is not a product of a number and of unknowns, or may overflow."""
    result: Size | None = None
    if operator == "Equal":
        if a == b or (isinstance(a, int) and isinstance(b, int)):
            return a == b
        number, size = (a, b) if isinstance(a, int) else (b, a)
        if isinstance(number, int) and not is_negative(size):
            return False if number < 0 or (number == 0 and is_positive(size)) else None
    elif operator == "Mul":
        result = times(a, b)
    elif operator == "Div":
        result = quotient(a, b) if is_positive(b) else None
    elif isinstance(a, int) and isinstance(b, int):
        result = a + b if operator == "Add" else a - b
    elif b == 0 or (a == 0 and operator == "Add"):
        result = a or b
    if result is None:
        return None
    return result if (result if isinstance(result, int) else result.factor) in _INT32 else None
