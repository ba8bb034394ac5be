"""Which tensors are sure to hold no NaN and no infinity, given an ordinary feed.

ONNX leaves open what a maximum over a NaN is, and a kernel's answer depends on where the NaN lies
in memory. The outputs need not show that there was one, so it must be ruled out beforehand.

The premise is that weights are finite, and that sums and products in fp32 do not overflow unless
a mask's value has gone into them. In fp16 they often do, so there nothing is finite.
"""

import functools
import math
import operator

from ortrocm.shapes.facts import BINARY, FINITE, NON_NEGATIVE, POSITIVE, UNKNOWN, Facts, Numbers
from ortrocm.shapes.rules.registry import Step
from ortrocm.shapes.symbolic import is_positive

# Each output element of these is an element of the first input.
_MOVE = frozenset(
    """
    Dropout Expand Flatten Gather Identity ReduceMax ReduceMin Reshape Slice Split Squeeze
    Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_CHOOSE = frozenset(("Concat", "Max", "Min", "Where"))
_NEVER_NEGATIVE = frozenset(("Abs", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Softmax"))
_KEEP_SIGN = frozenset(("Div", "Mul", "Reciprocal", "Sqrt"))
# These make finite numbers of ordinary ones, except where `leaves_domain` says otherwise.
_TAME = frozenset(
    """
    Add AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum DequantizeLinear
    DynamicQuantizeLinear Elu Erf Floor Gelu Gemm GlobalAveragePool GlobalMaxPool HardSigmoid
    HardSwish InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax MatMul MaxPool Mish
    Neg Pad Pow PRelu ReduceMean ReduceSum Resize Round Sigmoid Sign Sin Softplus Sub Sum Tanh
    TopK
    com.microsoft.Attention com.microsoft.BiasGelu com.microsoft.EmbedLayerNormalization
    com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu
    com.microsoft.SkipLayerNormalization
    """.split()  # noqa: SIM905
).union(_NEVER_NEGATIVE, _KEEP_SIGN)


def leaves_domain(step: Step, inputs: list[Facts]) -> bool:
    """Whether it can make a NaN, an infinity or a huge number out of ordinary ones."""
    first, last = inputs[0], inputs[-1]
    match step.operator:
        case "Div" | "Reciprocal":
            return POSITIVE not in last.numbers and last.bounds.low <= 0 <= last.bounds.high
        case "Log":
            return POSITIVE not in first.numbers
        case "Sqrt":
            return NON_NEGATIVE not in first.numbers
        case "Pow":
            is_root = POSITIVE in first.numbers and last.bounds.magnitude < 2
            return not is_root and last.bounds.exact not in (1, 2, 3)
        case "BatchNormalization" if NON_NEGATIVE not in last.numbers:  # It is the variance.
            return True
    return step.operator in ("Exp", "ReduceProd", "Sinh") or step.get("epsilon", 1) <= 0


def numbers_of(step: Step, inputs: list[Facts], result: Facts) -> Numbers:
    if result.dtype.kind == "b":
        return BINARY
    numbers = result.numbers if step.operator == "ConstantOfShape" else _carried(step, inputs)
    if result.dtype.kind != "f":  # An integer may wrap around, and so lose its sign.
        return BINARY if numbers == BINARY else FINITE
    return numbers & POSITIVE if step.half or result.dtype.itemsize == 2 else numbers


def _carried(step: Step, inputs: list[Facts]) -> Numbers:
    name, first = step.operator, inputs[0]
    if name.startswith(("Reduce", "Global")) and not all(map(is_positive, first.shape)):
        return UNKNOWN  # The mean or the maximum of nothing is not finite.
    if name == "Cast":  # A double may be too large for a float.
        return UNKNOWN if first.extreme and first.dtype == "float64" else first.numbers
    if name in _MOVE:
        return first.numbers
    if name in _CHOOSE:
        return _shared(inputs[1:] if name == "Where" else inputs)
    if name == "Sub" and first.bounds.exact == 1 and inputs[1].numbers == BINARY:
        return BINARY
    if name == "Mul" and _shared(inputs) == BINARY:
        return BINARY
    return _sign(name, inputs) | (FINITE if _stays_finite(step, inputs) else UNKNOWN)


def _stays_finite(step: Step, inputs: list[Facts]) -> bool:
    name = step.operator
    if name not in _TAME or FINITE not in _shared(inputs) or leaves_domain(step, inputs):
        return False
    if not all(math.isfinite(x) for x in step.attributes.values() if isinstance(x, float)):
        return False
    # A mask's value may be the lowest float, so it survives only what masks are used for.
    others = [one for one in inputs if not one.extreme]
    if len(others) == len(inputs) or name == "Softmax":
        return True
    return len(others) == 1 and (name == "Add" or (name == "Mul" and others[0].numbers == BINARY))


def _sign(name: str, inputs: list[Facts]) -> Numbers:
    first, last = inputs[0], inputs[-1]
    is_square = (name == "Pow" and last.bounds.exact == 2) or (name == "Mul" and first is last)
    if is_square or name in _NEVER_NEGATIVE:
        return NON_NEGATIVE
    if name == "Add" and NON_NEGATIVE in _shared(inputs):
        # An epsilon keeps a norm from 0, but a mask with one is as good as 0 in the padding.
        is_mask = BINARY in (first.numbers, last.numbers)
        return NON_NEGATIVE if is_mask else (first.numbers | last.numbers) & POSITIVE
    if name in ("ReduceMean", "ReduceSum"):  # A second input names the axes.
        return first.numbers & POSITIVE
    return _shared(inputs) & POSITIVE if name in _KEEP_SIGN else UNKNOWN


def _shared(inputs: list[Facts]) -> Numbers:
    return functools.reduce(operator.and_, (one.numbers for one in inputs))
