"""Two signs that a tie has decided a discontinuous operator, as it may on a correct GPU.

At a near tie, shaking the input one way or the other changes the CPU's own answer too. No shake
parts scores that have all saturated at 1. But such a tie only changes which elements are picked,
and in what order, so the two answers still have many numbers in common.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ortrocm.verification.tensors import Array, chunks, is_numeric

_SAMPLES = 4096
_ALIKE = 1e-4  # As a share of a number. It is far more than fp32's rounding.
_MANY = 0.25  # Correct detectors whose best scores were all 1 still had 45% in common.


def shaken(feed: Mapping[str, Any], names: Iterable[str], share: float) -> dict[str, Any]:
    """It moves zeros too, since a blank region of an image is full of ties."""
    generator, changed = np.random.default_rng(0), dict(feed)
    for name in names:
        sizes = np.abs(value := feed[name])
        noise = share * generator.standard_normal(value.shape, np.float32)
        changed[name] = np.asarray(value + (sizes + sizes.sum() / sizes.size) * noise, value.dtype)
    return changed


def have_much_in_common(gpu: list[Array], cpu: list[Array]) -> bool:
    """Whether many of the smaller answer's numbers stand anywhere in the other."""
    if cpu and not any(map(is_numeric, cpu)):
        return True
    gpu, cpu = list(filter(is_numeric, gpu)), list(filter(is_numeric, cpu))  # Not a map's keys.
    fewer, more = sorted((gpu, cpu), key=_count)
    if not _count(fewer):
        return False
    step = _count(fewer) // _SAMPLES + 1
    samples = np.concatenate([array.flat[::step] for array in fewer])
    samples = samples[:: len(samples) // _SAMPLES + 1]  # Even the smallest tensor has given one.
    margin = _ALIKE * np.abs(samples, dtype=np.float64) * (samples.dtype.kind == "f")
    low, high, found = samples - margin, samples + margin, np.zeros(samples.shape, bool)
    for ordered in map(np.sort, chunks(more)):
        found |= ordered.searchsorted(high, "right") > ordered.searchsorted(low)
    return bool(found.mean() >= _MANY)


def _count(arrays: list[Array]) -> int:
    return sum(array.size for array in arrays)
