"""Operators that combine the elements along an axis. Few of them may cross the padded one."""

import math

import numpy

from ortrocm.shapes.bounds import ANYTHING, Bounds, stored
from ortrocm.shapes.facts import FINITE, INT64, Ends, Facts, replaced, require_steady
from ortrocm.shapes.rules.registry import Step, rule
from ortrocm.shapes.symbolic import Symbolic, broadcast, grows, product, require

# The proof's main premise. It does not read the weights, so it cannot bound most attention scores,
# and takes a matrix product to stay below this. A mask of -1e9 outweighs that; -10,000 does not.
LARGEST_PRODUCT = 1e8
# A score this far below another gets a weight of exactly 0, even in double precision.
_VANISHING_GAP = 1000


def outweighs(mask: Bounds, live: Bounds) -> bool:
    return live.low - mask.high >= _VANISHING_GAP


def unread_product(step: Step, *inputs: Facts) -> Bounds:
    """The premise does not hold in fp16, whose lowest number is within the reach of real scores."""
    dtype = inputs[0].dtype
    if step.half or dtype.name not in ("float32", "float64") or any(x.extreme for x in inputs):
        return ANYTHING
    return Bounds(-LARGEST_PRODUCT, LARGEST_PRODUCT, nan=True)


@rule("MatMul")
def matmul(step: Step, a: Facts, b: Facts) -> Facts:
    left, right = a.rank - 1, max(b.rank - 2, 0)
    exposed = _sums_padding(step, a, left, b, right)
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[right + 1 :])
    bounds, terms = unread_product(step, a, b), a.shape[left]
    if isinstance(terms, int):
        largest = 2 * terms * a.bounds.magnitude * b.bounds.magnitude  # Half of it is for rounding.
        if largest < bounds.high:
            bounds = stored(Bounds(-largest, largest, nan=True), a.dtype, half=step.half)
    return Facts(shape, a.dtype, bounds, exposed=exposed)


@rule("MatMulInteger")
def integer_matmul(step: Step, a: Facts, b: Facts, *zeros: Facts | None) -> Facts:
    require(not zeros or not zeros[0] or product(zeros[0].shape) == 1, "each row has its own zero")
    require_steady(b, *zeros)
    a.require_fixed([-1])
    return Facts(matmul(step, a, b).shape, numpy.dtype("int32"))


@rule("Gemm", "alpha beta transA transB")
def gemm(step: Step, a: Facts, b: Facts, c: Facts | None = None) -> Facts:
    require(a.rank == b.rank == 2, "its inputs are not matrices")
    left, right = 0 if step.get("transA") else 1, 1 if step.get("transB") else 0
    exposed = _sums_padding(step, a, left, b, right)
    result = Facts((a.shape[1 - left], b.shape[1 - right]), a.dtype, exposed=exposed)
    _require_fits_into(result, c)
    return result


def _sums_padding(step: Step, a: Facts, left: int, b: Facts, right: int) -> bool:
    """Padding may be summed if one factor is 0 there. An infinity in the other then gives a NaN."""
    if not grows(a.shape[left]) and not grows(b.shape[right]):
        return False
    require(a.shape[left] == b.shape[right], "the axis meets another size")
    zero = a.along(left).padding.is_zero_or_nan or b.along(right).padding.is_zero_or_nan
    require(zero and a.dtype.kind == "f", "it sums the padding")
    step.forbid_splitting()
    return True


def _require_fits_into(x: Facts, *parameters: Facts | None) -> None:
    """For a parameter that is broadcast to x, but not x to it."""
    both = Facts(broadcast(x.shape, *(one.shape for one in parameters if one)), x.dtype)
    require((both.rank, both.growing) == (x.rank, x.growing), "the axis meets another size")


@rule("Softmax LogSoftmax", "axis")
def softmax(step: Step, x: Facts) -> Facts:
    # Before opset 13, all axes from the given one on are taken as one.
    axis = x.axis(step.get("axis", -1 if step.opset >= 13 else 1))
    axes = [axis] if step.opset >= 13 else list(range(axis, x.rank))
    if step.operator == "LogSoftmax":
        x.require_fixed(axes)
        return Facts(x.shape, x.dtype)
    result = Facts(x.shape, x.dtype, Bounds(0, 1.01, nan=True))
    if axes != [axis] or not grows(x.shape[axis]):
        x.require_fixed(axes)
        return result
    first, padding = x.along(axis)
    require(outweighs(padding, first), "no mask is sure to outweigh the padding's scores")
    step.forbid_splitting()
    result.ends[axis] = Ends(result.bounds, Bounds(0, 0, nan=True))
    result.exposed = True
    return result


@rule(
    "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
    "axes keepdims noop_with_empty_axes",
)
@rule("ArgMax ArgMin", "axis keepdims select_last_index")
def reduce(step: Step, x: Facts, given: Facts | None = None) -> Facts:
    gives_index = step.operator.startswith("Arg")
    named = [step.get("axis", 0)] if gives_index else step.axes(given)
    require(named or not step.get("noop_with_empty_axes"), "it has no axes")
    axes = {x.axis(axis) for axis in named or range(x.rank)}
    exposed = False
    if step.operator in ("ReduceMax", "ReduceMin"):
        _require_finite(step, x)
    if crossed := [axis for axis in axes if grows(x.shape[axis])]:
        if step.operator in ("ReduceMax", "ReduceMin"):
            _take_extremes(step, x)
        else:
            padding = x.along(crossed[0]).padding
            adds_zeros = step.operator == "ReduceSum" and padding.is_zero_or_nan
            require(adds_zeros and len(crossed) == 1, "it works across the axis")
            step.forbid_splitting()
            exposed = padding.nan
    keeps = step.get("keepdims", 1)
    require(keeps in (0, 1), "its attribute keepdims is not 0 or 1")
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keeps or a not in axes]
    return Facts(tuple(shape), INT64 if gives_index else x.dtype, exposed=exposed)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(step: Step, x: Facts) -> tuple[Facts, ...]:
    _require_finite(step, x)
    if x.growing:
        _take_extremes(step, x)
    byte = numpy.dtype("uint8")
    return Facts(x.shape, byte), Facts((), x.dtype), Facts((), byte)


def _require_finite(step: Step, x: Facts) -> None:
    """A maximum over a NaN depends on the layout in memory, even along an axis that is fixed."""
    if x.growing and x.dtype.kind == "f":
        require(FINITE in x.numbers, "it could take the largest or the smallest of some NaNs")
        step.conditions.ordinary = True


def _take_extremes(step: Step, x: Facts) -> None:
    """Copies of live elements change no minimum and no maximum."""
    require(not x.novel, "the padding could hold the largest or the smallest value")
    step.forbid_splitting()


@rule("CumSum", "exclusive reverse")
def running_sum(step: Step, x: Facts, given: Facts) -> Facts:
    (axis,) = given.integers()
    size = x.shape[x.axis(axis)]
    if isinstance(size, Symbolic) and grows(size):
        require(not step.get("reverse") and size.outer == 1, "it sums the padding")
        step.forbid_splitting()
    return Facts(x.shape, x.dtype, novel=grows(size))


@rule("TopK", "axis largest sorted")
def top(step: Step, x: Facts, given: Facts) -> tuple[Facts, ...]:
    axis, (count,) = x.axis(step.get("axis", -1)), given.integers()
    x.require_fixed([axis])
    require(step.get("sorted", 1), "its order is not defined")
    shape = replaced(x.shape, axis, count)
    return Facts(shape, x.dtype), Facts(shape, INT64, Bounds(0, math.inf))


@rule("LayerNormalization", "axis epsilon stash_type")
def layer_norm(step: Step, x: Facts, *parameters: Facts | None) -> Facts:
    x.require_fixed(range(x.axis(step.get("axis", -1)), x.rank))
    require_steady(*parameters)
    _require_fits_into(x, *parameters)
    return Facts(x.shape, x.dtype)
