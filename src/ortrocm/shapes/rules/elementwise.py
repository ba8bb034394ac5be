"""Operators in which each output element depends on one element of each input."""

import math
import operator
from collections.abc import Sequence

import numpy

from ortrocm.model.graph import DTYPES
from ortrocm.shapes import bounds
from ortrocm.shapes.bounds import ANYTHING, ONE, ZERO_TO_ONE, Bounds, DType, exactly, hull
from ortrocm.shapes.facts import BOOL, MASK_SIZED, Ends, Facts, require_steady
from ortrocm.shapes.rules.registry import Step, rule
from ortrocm.shapes.symbolic import broadcast, product, require

_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


@rule("Identity")
def identity(step: Step, x: Facts) -> Facts:
    return x


@rule("Dropout", "ratio seed")
def dropout(
    step: Step, x: Facts, ratio: Facts | None = None, training: Facts | None = None
) -> Facts:
    require(not training or training.bounds.exact == 0, "it may be random")
    require_steady(ratio)
    return x


@rule(
    """
    Abs Add And Ceil Cos Div Erf Exp Floor HardSwish Log Max Min Mish Mul Neg Not Or Pow PRelu
    Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Sub Sum Tanh Where
    Equal Greater GreaterOrEqual Less LessOrEqual
    com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu
    """
)
@rule("Elu HardSigmoid LeakyRelu com.microsoft.QuickGelu", "alpha beta")
@rule("Cast", "to saturate")
@rule("Clip", "min max")
@rule("Gelu", "approximate")
def elementwise(step: Step, *given: Facts | None) -> Facts:
    inputs = [one for one in given if one]
    dtype = _result_type(step, inputs)
    if step.operator in ("Clip", "PRelu") or step.operator.startswith("com.microsoft."):
        require_steady(*inputs[1:])  # These broadcast in one direction only.
    if step.operator.startswith("com.microsoft.") and inputs[1:]:
        inputs[0].require_fixed([-1])  # A bias is as long as that axis, even if its size is 1.
    if step.operator in ("Max", "Min", "Sum") and step.opset < 8:  # They do not broadcast yet.
        require(len({one.shape for one in inputs}) == 1, "its inputs may differ in shape")
    if step.operator == "Div" and dtype.kind != "f":
        _require_no_trap(*inputs)

    def evaluate(operands: Sequence[Bounds]) -> Bounds:
        return bounds.stored(_bounds(step.operator, operands), dtype, half=step.half)

    shape = broadcast(*(one.shape for one in inputs))
    result = Facts(shape, dtype, evaluate([one.bounds for one in inputs]))
    for axis in result.growing:
        ends = [one.along(axis - result.rank + one.rank) for one in inputs]
        result.ends[axis] = Ends(*map(evaluate, zip(*ends, strict=True)))
    if step.operator == "Cast" and dtype.name in ("int32", "int64"):
        result.counts = inputs[0].counts
    if step.operator == "Cast" and dtype.kind == "f" and inputs[0].dtype.kind != "f":
        result.extreme = MASK_SIZED <= inputs[0].bounds.magnitude < math.inf
    if step.operator in _COMPARISONS:
        _note_causal_mask(step, result, *inputs)
    return result


def _require_no_trap(dividend: Facts, divisor: Facts) -> None:
    """On x86 it ends the process to divide an integer by 0, or the lowest one by -1."""
    if divisor.bounds.low <= 0:
        require(not divisor.novel, "it could divide by zero in the padding")
        require(not dividend.novel, "its division could overflow in the padding")


def _result_type(step: Step, inputs: list[Facts]) -> DType:
    if step.operator == "Cast":
        require(step.get("to") in DTYPES, "it makes a type that the proof does not know")
        return DTYPES[step.get("to")]
    if step.operator in _COMPARISONS:
        return BOOL
    return inputs[1 if step.operator == "Where" else 0].dtype


def _bounds(name: str, operands: Sequence[Bounds]) -> Bounds:
    a, b = operands[0], operands[-1]
    match name:
        case "Cast":
            return a
        case "Neg":
            return bounds.negate(a)
        case "Add" | "Or":
            return bounds.add(a, b)
        case "Sub":
            return bounds.add(a, bounds.negate(b))
        case "Not":
            return bounds.add(ONE, bounds.negate(a))
        case "Mul" | "And":
            return bounds.multiply(a, b)
        case "Div":
            return bounds.divide(a, b)
        case "Where":
            return hull(*operands[1:]) if a.exact is None else operands[1 if a.exact else 2]
        case "Cos" | "Erf" | "Sigmoid" | "Sin" | "Tanh":
            return Bounds(-1.01, 1.01, nan=True)
    if name in _COMPARISONS:
        if a.exact is None or b.exact is None:
            return ZERO_TO_ONE
        return exactly(_COMPARISONS[name](a.exact, b.exact))
    return ANYTHING


def _note_causal_mask(step: Step, result: Facts, a: Facts, b: Facts) -> None:
    """Where row numbers are compared with column numbers, any padded one is above any live one."""
    if a.counts is None or b.counts is None:
        return
    left, right = a.counts + result.rank - a.rank, b.counts + result.rank - b.rank
    if left != right and result.shape[left] == result.shape[right]:
        compare = _COMPARISONS[step.operator]
        same, below, above = (exactly(compare(*pair)) for pair in ((0, 0), (0, 1), (1, 0)))
        result.ends[left] = Ends(hull(same, below), above)
        result.ends[right] = Ends(hull(same, above), below)


@rule("QuantizeLinear DequantizeLinear", "axis saturate")
def quantize(step: Step, x: Facts, scale: Facts, zero: Facts | None = None) -> Facts:
    require_steady(scale, zero)
    if product(scale.shape) != 1:
        x.require_fixed([step.get("axis", 1)])
    if step.operator == "DequantizeLinear":
        return Facts(x.shape, scale.dtype)
    return Facts(x.shape, zero.dtype if zero else numpy.dtype("uint8"))
