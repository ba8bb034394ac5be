"""Which programs may share their weights, and what each is known to upload.

csrc/hooks/shared_weights.h does the sharing. It could corrupt a live program if MIGraphX wrote into
a weight, so it is allowed only for what is listed here.
"""

import contextlib
import re

from ortrocm import _native
from ortrocm.compiling.cache_folder import open_folder
from ortrocm.compiling.cache_notes import MALFORMED
from ortrocm.model.outline import Outline
from ortrocm.settings import CacheSettings

Uploads = list[tuple[int, int]]  # Each allocation's size, and the fingerprint of its content.

# MIGraphX 7.2.4 lowers these to kernels that write only to an output of their own. That is not so
# for GroupQueryAttention, whose concat_past_present updates `past`, or for a Loop's condition.
_READ_ONLY = """
    Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant
    ConstantOfShape Conv ConvInteger ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div
    Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand Flatten Floor Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul MatMulInteger Max MaxPool Mean
    Min Mod Mul Neg Not Or PRelu Pad Pow QLinearConv QLinearMatMul QuantizeLinear Range Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round Selu
    Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum
    Tanh Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""
_OPERATORS = frozenset(_READ_ONLY.split())
# Others may make a load run kernels on new buffers, as MIGRAPHX_ENABLE_GEMM_TUNING does.
_VARIABLE = re.compile(r"MIGRAPHX_(SET_GEMM_PROVIDER|GPU_COMPILE_PARALLEL|DISABLE_\w+|TRACE_\w+)=")
_TUNES = re.compile(r"exhaustive_tune\w*=(?!0$|false$|$)", re.IGNORECASE)


def obstacle(outline: Outline, settings: list[str]) -> str | None:
    """Why such programs must each have their own. `settings` are options, as NAME=VALUE."""
    if not outline.readable:
        return "the model is not in ONNX's own format"
    if unlisted := (outline.operators - _OPERATORS) | {name for _, name in outline.unlisted}:
        return f"{min(unlisted)} is not known to leave its weights unchanged"
    variables = _native.environment()
    if any(map(_TUNES.search, [*settings, *variables])):
        return "exhaustive tuning runs kernels while a program loads"
    for entry in variables:
        if entry.startswith("MIGRAPHX_") and not _VARIABLE.match(entry):
            return f"{entry.partition('=')[0]} may change how a program loads"
    return None


class KnownUploads:
    """By key, for one session. A wrong list costs a second load, and never an answer."""

    def __init__(self, settings: CacheSettings, *, may_store: bool) -> None:
        self._settings, self._stores = settings, bool(settings.folder) and may_store
        self._lists: dict[str, Uploads] = {}

    def get(self, key: str) -> Uploads:
        if key not in self._lists and self._stores:
            with contextlib.suppress(OSError, *MALFORMED), open_folder(self._settings) as folder:
                noted = folder.read_uploads(key)
                return [(int(size) % 2**64, int(content) % 2**64) for size, content in noted]
        return self._lists.get(key, [])

    def put(self, key: str, uploads: Uploads) -> None:
        if self._stores:
            with contextlib.suppress(OSError), open_folder(self._settings) as folder:
                folder.write_uploads(key, uploads)
                return
        self._lists[key] = uploads
