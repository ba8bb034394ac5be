"""Decides whether a GPU's answer is grossly wrong, given the CPU's. docs/verification.md has the
reasons. A false alarm costs a user the GPU, so every doubt favours the GPU.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ortrocm.verification import ties
from ortrocm.verification.sensitivity import Mark, Sensitivity
from ortrocm.verification.tensors import Array, chunks, is_constant, is_numeric, tensors_in

Values = Mapping[str, Any]  # A feed, or an answer, by name.
RunOnCpu = Callable[[Values], Values | None]  # None if the CPU gives no answer.


class Verdict(enum.IntEnum):
    """From the best to the worst."""

    AGREES = enum.auto()
    UNTELLING = enum.auto()  # Nothing speaks against the GPU, but a fault might not have shown.
    UNCLEAR = enum.auto()  # The answers differ, as those of a correct GPU might.
    SUSPECT = enum.auto()  # The values differ by more than rounding explains.
    WRONG = enum.auto()  # No input excuses it.


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Verdict
    reason: str = ""
    relative_error: float | None = None
    largest_error: float | None = None
    may_be_a_tie: bool = False  # Only a discontinuous operator excuses the difference.

    def __str__(self) -> str:
        return f"the output {self.name!r} {self.reason}"


class Tolerance(NamedTuple):
    """A user's own bounds on each element, as in numpy.isclose. They replace the rule's."""

    rtol: float
    atol: float


class _Limits(NamedTuple):
    error: float  # The most that is allowed, as a share of the answer's norm.
    floor: float  # An error whose own norm is below this may be all that rounding has left.
    nudge: float  # The share by which the feed is changed for a second run on the CPU.
    gain: float  # Honest rounding may move an answer this many times as far as that nudge does.
    huge: float  # From this size on, a number is taken for a mask or an overflow.


_LIMITS = {
    "fp32": _Limits(0.02, 1e-3, 3e-7, 1e3, 1e8),
    "fp16": _Limits(0.2, 0.2, 3e-7, 3e4, 6e4),
    "bf16": _Limits(0.5, 0.5, 3e-7, 2e5, 6e4),
    "int8": _Limits(0.5, 0.5, 1e-2, 3.0, 6e4),  # One flipped quantisation step sets off many more.
}
_PADDED_ROWS = 16
_MASKED = -1e4  # BERT's additive mask; later ones are lower still.
_FIRMER_NUDGE = 100  # times
_BEHIND_A_JUMP = "behind a discontinuous operator"


class _Gap(NamedTuple):
    error: float  # The norm of the difference.
    norm: float  # Of the CPU's answer. Neither norm counts its NaNs and huge numbers.
    largest: float
    odd: int  # How many elements disagree about being a NaN, or huge.
    is_lost: bool  # Most of the CPU's ordinary numbers are NaN on the GPU.


class Rule:
    def __init__(self, sensitivity: Sensitivity, tolerance: Tolerance | None = None) -> None:
        self.sensitivity, self._tolerance = sensitivity, tolerance
        self._limits = _LIMITS[sensitivity.precision]

    def mark(self, output: str) -> Mark:
        return self.sensitivity.marks.get(output, Mark.NOTHING)

    def judge(self, feed: Values, gpu: Values, cpu: Values, run_on_cpu: RunOnCpu) -> list[Finding]:
        """One finding for each output. `run_on_cpu` is called only on a mismatch."""
        nudged = _to_nudge(feed)
        # A nudge must be at least the last bit of each input's type.
        nudge = max([self._limits.nudge, *(float(np.finfo(feed[n].dtype).eps) for n in nudged)])
        again = functools.cache(lambda times: run_on_cpu(_nudged(feed, nudged, times * nudge)))
        shaken = functools.cache(lambda share: run_on_cpu(ties.shaken(feed, nudged, share)))
        constant, findings = _is_constant(feed), []
        with np.errstate(all="ignore"):
            for name in cpu:
                ours, theirs = tensors_in(gpu[name]), tensors_in(cpu[name])
                if not (finding := self._by_form(name, ours, theirs)):
                    gap = self._gap(ours, theirs)
                    finding = self._by_values(name, ours, theirs, gap, constant)
                    if finding.verdict is Verdict.SUSPECT and nudged:
                        gain = self._limits.gain * self._limits.nudge / nudge
                        finding = self._after_second_run(finding, theirs, gap, again, gain)
                if finding.may_be_a_tie and nudged and not constant:
                    finding = self._after_seeking_a_tie(finding, ours, theirs, shaken)
                findings.append(finding)
        return findings

    def _by_form(self, name: str, gpu: list[Array], cpu: list[Array]) -> Finding | None:
        """None if the two have the same shapes and types."""
        ours, theirs = ([(a.dtype.kind, a.itemsize, a.shape) for a in each] for each in (gpu, cpu))
        if ours == theirs:
            return None
        reason = f"is {_form(gpu)} on the GPU and {_form(cpu)} on the CPU"
        retyped = len(gpu) == len(cpu) == 1 and ours[0][:2] != theirs[0][:2]
        if retyped or not self.mark(name) & (Mark.JUMP | Mark.CHANCE):
            return Finding(name, Verdict.WRONG, reason)
        if Mark.CHANCE in self.mark(name):
            return Finding(name, Verdict.UNTELLING, "depends on a random operator")
        pads = self.sensitivity.operators & {"NonMaxSuppression", "NonZero"}
        if pads and len(gpu) == len(cpu) == 1 and _is_padded(gpu[0], cpu[0]):
            return Finding(name, Verdict.WRONG, f"{reason}, as it is padded after {min(pads)}")
        return Finding(name, Verdict.UNCLEAR, f"{reason}, {_BEHIND_A_JUMP}", may_be_a_tie=True)

    def _by_values(
        self, name: str, gpu: list[Array], cpu: list[Array], gap: _Gap, constant: bool
    ) -> Finding:
        share = gap.error / gap.norm if gap.norm else (math.inf if gap.error else 0.0)
        found = functools.partial(Finding, name, relative_error=share, largest_error=gap.largest)
        mark, allowed = self.mark(name), self._limits.error
        if Mark.CHANCE in mark:
            return found(Verdict.UNTELLING, "depends on a random operator")
        if not cpu:
            return found(Verdict.UNTELLING, "has no tensor that NumPy can hold")

        differs = f"is off by {share:.1%} of its norm" if gap.norm else "is not all zeros"
        differs = differs if math.isfinite(gap.error) else "has NaN or infinity on the GPU alone"
        if self._tolerance:
            if not (beyond := _count_beyond(gpu, cpu, self._tolerance)):
                return found(Verdict.AGREES)
            count = sum(array.size for array in cpu)
            differs = f"has {beyond:,} of {count:,} elements beyond the tolerance"
        elif self._is_exact(name) and _differ_in_whole_numbers(gpu, cpu):
            differs = "has other whole numbers"
        elif gap.error <= allowed * gap.norm and not gap.odd:
            if constant:
                return found(Verdict.UNTELLING, "is the same, but the input is constant")
            if not gap.norm:
                return found(Verdict.UNTELLING, "is the same, but has no ordinary number but 0")
            return found(Verdict.AGREES)
        elif gap.error <= allowed * gap.norm:
            return found(Verdict.UNCLEAR, f"has {gap.odd:,} elements that overflow differently")
        elif constant:
            return found(Verdict.UNCLEAR, f"{differs}, but the input is constant")
        elif not gap.norm or gap.error <= self._limits.floor:
            return found(Verdict.UNCLEAR, f"{differs}, but is too near to zero to tell")
        elif math.isnan(gap.error) and not gap.is_lost and not all(map(_is_finite, chunks(cpu))):
            return found(Verdict.UNCLEAR, f"{differs}, but overflows on the CPU too")
        if Mark.JUMP in mark and not math.isnan(gap.error):
            return found(Verdict.UNCLEAR, f"{differs}, {_BEHIND_A_JUMP}", may_be_a_tie=True)
        return found(Verdict.SUSPECT, differs)

    def _after_second_run(
        self,
        finding: Finding,
        cpu: list[Array],
        gap: _Gap,
        again: Callable[[int], Values | None],
        gain: float,
    ) -> Finding:
        """Some models make much of a little rounding. The CPU then disagrees with itself too."""
        if self._tolerance or self._is_exact(finding.name):
            return finding

        def movement(times: int) -> float:
            nudged = tensors_in((again(times) or {}).get(finding.name))
            same_form = [a.shape for a in nudged] == [a.shape for a in cpu]
            return self._gap(nudged, cpu).error / times if same_form else math.inf

        # An answer of a few numbers, such as a loss, often rounds back to the very same ones.
        if not (moved := movement(1)) and gain >= _FIRMER_NUDGE:
            moved = movement(_FIRMER_NUDGE)
        scale = max(gap.norm, 1)
        to_explain = self._limits.error * scale if math.isnan(gap.error) else min(gap.error, scale)
        # An answer that does not move at all has swallowed the nudge, which then shows nothing.
        if 0 < gain * moved < to_explain:
            return finding
        reason = f"{finding.reason}, which rounding may explain"
        return replace(finding, verdict=Verdict.UNCLEAR, reason=reason)

    def _after_seeking_a_tie(
        self,
        finding: Finding,
        gpu: list[Array],
        cpu: list[Array],
        shaken: Callable[[float], Values | None],
    ) -> Finding:
        """In a coarser precision nearly every input has a tie, so this is for fp32 alone."""

        def stands(share: float) -> bool:
            answer = tensors_in((shaken(share) or {}).get(finding.name))
            if [a.shape for a in answer] != [a.shape for a in cpu]:
                return False
            gap = self._gap(answer, cpu)
            return gap.error <= self._limits.error * gap.norm and not gap.odd

        if self._tolerance or self.sensitivity.precision != "fp32":
            return finding
        if self.sensitivity.ranks_saturated_scores and not any(map(_is_float, cpu)):
            return finding  # An index alone shows neither sign of such a tie.
        share = self._limits.gain * self._limits.nudge  # As far as honest rounding may reach.
        if ties.have_much_in_common(gpu, cpu) or not (stands(share) and stands(-share)):
            return finding
        reason = f"{finding.reason}, with no sign of a tie"
        return replace(finding, verdict=Verdict.SUSPECT, reason=reason)

    def _is_exact(self, name: str) -> bool:
        inexact = Mark.ROUNDING | Mark.JUMP
        return self.sensitivity.precision == "fp32" and not self.mark(name) & inexact

    def _gap(self, gpu: list[Array], cpu: list[Array]) -> _Gap:
        error = norm = largest = 0.0
        odd = infinite = count = nans = ordinaries = 0
        has_numbers = any(map(is_numeric, cpu))
        for ours, theirs in zip(chunks(gpu), chunks(cpu), strict=True):
            if not is_numeric(theirs):  # Text is either equal or not.
                if has_numbers and (ours == theirs).all():
                    continue  # A map's keys would outweigh its values.
                ours, theirs = 1 + (ours != theirs), np.ones(theirs.shape)
            huge = self._limits.huge if _is_float(theirs) else math.inf
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            # A number near 0 that is flushed to 0 may honestly become an infinity further on.
            ordinary, overflowed = np.abs(theirs) < huge, np.isinf(ours)
            alike = (np.sign(ours) == np.sign(theirs)) & (np.abs(ours) >= huge / 2)
            alike &= overflowed | np.isfinite(theirs)  # MIGraphX's casts clamp an infinity.
            alike |= np.isnan(ours) & np.isnan(theirs)
            odd += int(np.count_nonzero(np.where(ordinary, overflowed, ~alike)))
            infinite += int(np.count_nonzero(ordinary & overflowed))
            count += theirs.size
            nans += int(np.count_nonzero(ordinary & np.isnan(ours)))
            ordinaries += int(np.count_nonzero(ordinary))
            difference = np.abs(ours - theirs)[ordinary & ~overflowed]
            error += float(np.square(difference).sum())
            norm += float(np.square(theirs[ordinary]).sum())
            largest = float(difference.max(initial=largest))
        if infinite > count / 2:
            error = largest = math.inf
        return _Gap(math.sqrt(error), math.sqrt(norm), largest, odd, nans > ordinaries / 2)


def _to_nudge(feed: Values) -> list[str]:
    """A mask or a state of zeros swallows a nudge, so it is left alone beside any other input."""
    floats = [name for name, value in feed.items() if _is_float(value)]
    masks = [name for name in floats if all(map(_is_mask, chunks([feed[name]])))]
    return floats if len(masks) == len(feed) else [name for name in floats if name not in masks]


def _is_mask(numbers: Array) -> bool:
    return bool(((numbers == 0) | (numbers == 1) | (numbers <= _MASKED)).all())


def _nudged(feed: Values, names: list[str], share: float) -> Values:
    generator, nudged = np.random.default_rng(0), dict(feed)
    for name in names:
        value = feed[name]
        noise = generator.standard_normal(value.shape, np.float32)
        nudged[name] = np.asarray(value + value * (share * noise), value.dtype)
    return nudged


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _is_finite(array: Array) -> bool:
    return not _is_float(array) or bool(np.isfinite(array).all())


def _is_constant(feed: Values) -> bool:
    """Programs warm up on zeros or ones, which hide faults, and which normalise to noise."""
    arrays = [array for value in feed.values() for array in tensors_in(value) if array.size]
    if large := [array for array in arrays if array.size > 1]:
        return all(map(is_constant, large))
    return bool(arrays) and all(array.item() in (0, 1) for array in arrays)


def _differ_in_whole_numbers(gpu: list[Array], cpu: list[Array]) -> bool:
    """A norm would miss the low bits of an int64."""
    return not any(map(_is_float, cpu)) and not all(map(np.array_equal, chunks(gpu), chunks(cpu)))


def _count_beyond(gpu: list[Array], cpu: list[Array], tolerance: Tolerance) -> int:
    def beyond(ours: Array, theirs: Array) -> Any:
        if theirs.dtype.kind not in "fiu":
            return ours != theirs
        return ~np.isclose(ours.astype(np.float64), theirs, *tolerance, equal_nan=True)

    pairs = zip(chunks(gpu), chunks(cpu), strict=True)
    return sum(int(np.count_nonzero(beyond(*pair))) for pair in pairs)


def _form(arrays: list[Array]) -> str:
    if len(arrays) != 1:
        return f"{len(arrays)} tensors of {sum(array.size for array in arrays):,} elements"
    return f"{arrays[0].dtype}{list(arrays[0].shape)}"


def _is_padded(gpu: Array, cpu: Array) -> bool:
    """MIGraphX gives NonMaxSuppression and NonZero their largest shape, and fills it with zeros."""
    if gpu.ndim != cpu.ndim or gpu.ndim < 2 or any(map(int.__lt__, gpu.shape, cpu.shape)):
        return False
    # The indices themselves: the CPU's, and then at least two that are 0, where none may repeat.
    if gpu.dtype == np.int64 and gpu.ndim == 2:
        for ours, theirs in ((gpu, cpu), (gpu.T, cpu.T)):
            rest = ours[len(theirs) :]
            if len(rest) > 1 and not rest.any() and np.array_equal(ours[: len(theirs)], theirs):
                return True
    # Boxes that were gathered by those indices: the same one, over and over.
    longer = gpu.shape[-2] >= cpu.shape[-2] + _PADDED_ROWS and gpu.shape[-1] > 2
    return longer and gpu.size > 0 and bool((gpu[..., -_PADDED_ROWS:, :] == gpu[..., -1:, :]).all())
