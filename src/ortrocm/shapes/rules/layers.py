"""Whole layers: those for images, and those that ONNX Runtime's optimizer fuses."""

import numpy

from ortrocm.shapes import bounds
from ortrocm.shapes.bounds import ONE, ZERO, exactly
from ortrocm.shapes.facts import Facts, require_steady
from ortrocm.shapes.rules.reductions import layer_norm, outweighs, unread_product
from ortrocm.shapes.rules.registry import Step, rule
from ortrocm.shapes.rules.sizes import as_shape
from ortrocm.shapes.symbolic import (
    N,
    Refused,
    Size,
    grows,
    is_positive,
    quotient,
    require,
    times,
    unknown,
)

_WINDOW = "auto_pad dilations kernel_shape pads strides"
# In these, a scale of 1 takes each index to itself.
_PLAIN_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _each_image(x: Facts, *parameters: Facts | None) -> None:
    x.require_fixed(range(1, x.rank))
    require_steady(*parameters)


@rule("BatchNormalization InstanceNormalization", "epsilon momentum training_mode")
def normalize(step: Step, x: Facts, *parameters: Facts) -> Facts:
    require(not step.get("training_mode"), "it is training")
    _each_image(x, *parameters)
    return Facts(x.shape, x.dtype)


@rule("GlobalAveragePool GlobalMaxPool")
def global_pool(step: Step, x: Facts) -> Facts:
    _each_image(x)
    return Facts((*x.shape[:2], *[1] * (x.rank - 2)), x.dtype)


@rule("AveragePool MaxPool", f"{_WINDOW} ceil_mode count_include_pad storage_order")
def pool(step: Step, x: Facts) -> Facts:
    _each_image(x)
    # ONNX Runtime gives an empty side where the window does not fit. For Conv that is an error.
    sides = _windows(step, x, step.get("kernel_shape"))
    sides = [side if isinstance(side, int) else unknown(may_be_zero=True) for side in sides]
    return Facts((*x.shape[:2], *sides), x.dtype)


@rule("Conv", f"{_WINDOW} group")
def convolve(step: Step, x: Facts, weights: Facts, bias: Facts | None = None) -> Facts:
    _each_image(x, weights, bias)
    return Facts((x.shape[0], weights.shape[0], *_windows(step, x, [*weights.shape[2:]])), x.dtype)


@rule("ConvTranspose", f"{_WINDOW} group output_padding output_shape")
def convolve_back(step: Step, x: Facts, weights: Facts, bias: Facts | None = None) -> Facts:
    _each_image(x, weights, bias)
    channels = times(weights.shape[1], step.get("group", 1))
    return Facts((x.shape[0], channels, *(unknown() for _ in x.shape[2:])), x.dtype)


def _windows(step: Step, x: Facts, kernel: list[Size]) -> list[Size]:
    """How often a window fits along each side of an image."""
    sides = x.rank - 2
    pads, ones = step.get("pads", [0] * 2 * sides), [1] * sides
    is_plain = step.get("auto_pad", "NOTSET") == "NOTSET" and not step.get("ceil_mode")
    counts: list[Size] = []
    for side, (size, width) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        if is_plain and isinstance(size, int) and isinstance(width, int):
            reach = (width - 1) * step.get("dilations", ones)[side] + 1
            room = size + pads[side] + pads[side + sides] - reach
            counts.append(room // step.get("strides", ones)[side] + 1 if room >= 0 else unknown())
        else:
            counts.append(unknown())
    return counts


@rule(
    "Resize",
    "coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value mode "
    "nearest_mode",
    size_inputs=[3],
)
def resize(
    step: Step, x: Facts, region: Facts | None, scales: Facts | None, sizes: Facts | None = None
) -> Facts:
    mode = step.get("coordinate_transformation_mode", "half_pixel")
    require(mode in _PLAIN_COORDINATES, f"its mode {mode} is not known")
    _each_image(x, region, scales)
    # A kernel may interpolate along every axis, and give the next image a weight of 0.
    require(not x.novel, "it could take a NaN from the padding")
    # ONNX Runtime's does so to a tensor of two or three axes, even between live rows.
    blends_rows = x.growing and x.rank < 4 and step.get("mode", "nearest") != "nearest"
    require(not blends_rows, "it works across the axis")
    if sizes:
        shape = as_shape(sizes.sizes())
        keeps_axis = shape[0] == x.shape[0] or not (x.growing or grows(shape[0]))
        require(keeps_axis and not any(map(grows, shape[1:])), "it resizes the axis")
        return Facts(shape, x.dtype)
    if not scales or scales.values is None or scales.values[0] != 1:
        raise Refused("it may resize the axis")
    shape = tuple(
        size if by == 1 else unknown(may_be_zero=by < 1 or not is_positive(size))
        for size, by in zip(x.shape, scales.values, strict=True)
    )
    return Facts(shape, x.dtype)


@rule("com.microsoft.SkipLayerNormalization", "epsilon")
def skip_layer_norm(
    step: Step, x: Facts, skip: Facts, *parameters: Facts | None
) -> tuple[Facts | None, ...]:
    require(x.shape == skip.shape, "its inputs may differ in shape")
    return layer_norm(step, x, *parameters), None, None, Facts(x.shape, x.dtype)


@rule("com.microsoft.EmbedLayerNormalization", "epsilon mask_index_type")
def embed(
    step: Step,
    ids: Facts,
    segments: Facts | None,
    words: Facts,
    positions: Facts,
    kinds: Facts | None,
    gamma: Facts,
    beta: Facts,
    mask: Facts | None = None,
) -> tuple[Facts, ...]:
    require_steady(words, positions, kinds, gamma, beta)
    require(all(x.shape == ids.shape for x in (segments, mask) if x), "its inputs may differ")
    require(not any(x.novel for x in (ids, segments) if x), "an index could be out of range")
    batch, tokens = ids.shape
    if grows(tokens):
        if mask or tokens != N or not isinstance(positions.shape[0], int):
            raise Refused("it works across the axis")
        step.limit_to(positions.shape[0])
        step.forbid_splitting()
    embedded = Facts((batch, tokens, words.shape[1]), words.dtype, novel=grows(tokens))
    return embedded, Facts((batch,), numpy.dtype("int32"))


@rule("com.microsoft.Attention", "mask_filter_value num_heads scale")
def attention(
    step: Step, x: Facts, weights: Facts, bias: Facts | None = None, mask: Facts | None = None
) -> Facts:
    require_steady(weights, bias)
    x.require_fixed([2])
    require(not mask or mask.shape in (x.shape[:1], x.shape[:2]), "its kind of mask is not known")
    batch, tokens, _ = x.shape
    if grows(tokens):
        scores = unread_product(step, x, weights)
        masked = bounds.add(scores, exactly(step.get("mask_filter_value", -1e4)))
        is_masked = mask and mask.rank == 2 and mask.along(1) == (ONE, ZERO)
        is_masked = is_masked and abs(step.get("scale", 0)) <= 1 and outweighs(masked, scores)
        require(is_masked, "no mask is sure to outweigh the padding's scores")
        step.forbid_splitting()
    width = quotient(weights.shape[1], 3) or unknown()
    return Facts((batch, tokens, width), x.dtype, exposed=grows(tokens))
