"""One rule for each family of operators. An operator that has none is refused."""

from dataclasses import replace

from ortrocm.shapes.facts import MASK_SIZED, Facts
from ortrocm.shapes.rules import elementwise, finiteness, layers, layout, reductions, sizes
from ortrocm.shapes.rules.registry import RULES, Conditions, Step
from ortrocm.shapes.symbolic import Refused, require

__all__ = ["RULES", "Conditions", "Step", "apply", "elementwise", "layers", "layout", "reductions"]

_HIGHEST_RANK = 16

# If a NaN takes the place of an input element, each output element of these is unchanged or a NaN.
# So a NaN that leaks out of the padding either does no harm, or shows in the model's outputs.
KEEP_NAN = frozenset(
    """
    Abs Add Cast Concat Cos Div Dropout Erf Exp Expand Flatten Gather Gelu Gemm Identity
    LayerNormalization Log LogSoftmax MatMul Mul Neg Pow Reciprocal ReduceL2 ReduceMean ReduceSum
    Reshape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze Where
    com.microsoft.Attention com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu
    com.microsoft.QuickGelu com.microsoft.SkipLayerNormalization
    """.split()  # noqa: SIM905
)


def apply(step: Step, inputs: list[Facts | None]) -> list[Facts | None]:
    """The facts of a node's outputs."""
    if step.operator not in RULES:
        raise Refused("the proof has no rule for it")
    function, attributes, size_inputs = RULES[step.operator]
    for name, value in step.attributes.items():
        require(name in attributes and value is not None, f"its attribute {name} is not known")
    if folded := sizes.fold(step, inputs):
        return [folded]
    for place, one in enumerate(inputs):
        require(not one or place in size_inputs or not one.holds_n, "it computes with the size")
    made = function(step, *inputs)
    results = made if isinstance(made, tuple) else (made,)
    if step.operator == "Shape":  # It reads no element.
        return list(results)
    given = [one for one in inputs if one]
    return [result and _inheriting(step, given, result) for result in results]


def _inheriting(step: Step, inputs: list[Facts], result: Facts) -> Facts:
    require(0 not in result.shape, "it makes an empty tensor")
    require(result.rank <= _HIGHEST_RANK, "it makes too many axes")
    exposed = any(one.exposed for one in inputs)
    keeps_nan = step.operator in KEEP_NAN and result.dtype.kind == "f"
    require(keeps_nan or not exposed, "it could hide a NaN that comes from the padding")
    novel = bool(result.growing) and (result.novel or any(one.novel for one in inputs))
    # Live elements say nothing of how large the padding becomes, where it is divided by a mask.
    extreme = result.extreme or (novel and finiteness.leaves_domain(step, inputs))
    return replace(
        result,
        numbers=finiteness.numbers_of(step, inputs, result),
        novel=novel,
        exposed=exposed or result.exposed,
        extreme=result.bounds.magnitude >= MASK_SIZED
        and (extreme or any(one.extreme for one in inputs)),
    )
