"""Has the CPU run a session's feed, and holds the GPU's answer against its answer."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from ortrocm.lazy import cached_property
from ortrocm.loading import runs
from ortrocm.loading.cpu_session import CpuSession, CpuUnavailable
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.request import Run
from ortrocm.model.graph import read_graph_of
from ortrocm.model.source import ModelChanged
from ortrocm.providers.precision import coarsest_precision
from ortrocm.verification.rule import Rule, Values, Verdict
from ortrocm.verification.sensitivity import Mark, trace
from ortrocm.verification.tensors import plain

LONGEST_RUN = 20.0  # Seconds, for one run on the CPU.
ALLOWANCE = 60.0  # Seconds, for all of a session's checks, on top of as long as it has compiled.
_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    answer: Any = None  # The CPU's.
    scalars: tuple[int, ...] = ()  # The outputs that are scalars on the CPU alone, by place.


class Judge:
    def __init__(self, recipe: Recipe, cpu: CpuSession, attributes: Mapping[str, Any]) -> None:
        """`attributes` are those of ONNX Runtime's session."""
        self._recipe, self._cpu = recipe, cpu
        self._outputs = attributes["_outputs_meta"]
        self._takes_adapters = bool(attributes["_overridable_initializers"])
        self._precision = coarsest_precision(recipe.providers[recipe.managed[0].name])
        self._seconds = 0.0
        self._too_slow = float("inf")  # The fewest elements of a feed that has taken too long.
        outline = recipe.source.outline
        # The CPU's copy of such a model is like the GPU's only until either has run.
        self.keeps_state = outline.has_generator or bool(outline.unlisted)
        self.obstacle = None if outline.readable else "the model is not in ONNX's own format"
        if custom := sorted(each for each in outline.unlisted if each[0] not in _BUILT_IN_DOMAINS):
            self.obstacle = f"the custom operator {'.'.join(custom[0])} must not run twice"

    @property
    def may_give_scalars(self) -> bool:
        """ONNX Runtime shows a scalar and an unknown rank alike."""
        return any(not output.shape for output in self._outputs)

    @property
    def has_time(self) -> bool:
        compiled = self._recipe.cache.compiler.compiles.seconds if self._recipe.cache else 0
        return self._seconds < ALLOWANCE + compiled

    def declared_scalars(self, run: Run, outputs: Sequence[Any]) -> tuple[int, ...]:
        """The places of the outputs that the model declares as scalars, but that have a shape."""
        unranked = {output.name for output in self._outputs if not output.shape}
        return tuple(
            place
            for place, name in enumerate(self._names(run))
            if name in unranked and _is_boxed(outputs[place]) and name in self._scalars
        )

    def compare(self, run: Run, outputs: Sequence[Any], *, owed: bool) -> Judgement:
        """`owed`: the program has given a suspect answer, so the CPU's run has no bounds.

        Raises CpuUnavailable if the program cannot be checked at all.
        """
        if not run.is_on_the_host:
            return Judgement(Verdict.UNTELLING, "its inputs are on the GPU")
        if run.options is not None and self._takes_adapters and not owed:
            return Judgement(Verdict.UNTELLING, "its RunOptions may hold a LoRA adapter")
        start = time.monotonic()
        try:
            return self._judged(run, outputs, self._on_cpu(run, owed))
        except CpuUnavailable:
            raise
        except Exception as error:
            if run.options is not None and run.options.terminate:
                raise
            # The caller has an answer, and must not lose it to a check that it did not ask for.
            return Judgement(Verdict.UNTELLING, f"the CPU gives no answer to compare: {error}")
        finally:
            self._seconds += time.monotonic() - start

    def _on_cpu(self, run: Run, owed: bool) -> Any:
        if owed:
            return self._cpu.run(run)
        if not self.has_time:
            raise CpuUnavailable(f"this session's checks have taken {self._seconds:.3g} s already")
        if (size := sum(map(np.prod, run.shapes.values()))) >= self._too_slow:
            raise CpuUnavailable("the CPU has taken too long over an input that was no larger")
        try:
            return self._cpu.run_within(LONGEST_RUN, run)
        except CpuUnavailable as error:
            self._too_slow = size if error.timed_out else self._too_slow
            raise

    def _judged(self, run: Run, outputs: Sequence[Any], answer: Any) -> Judgement:
        names, rule = self._names(run), self._rule
        gpu, cpu = ([plain(value) for value in values] for values in (outputs, answer))
        scalars = tuple(
            place
            for place, value in enumerate(cpu)
            if getattr(value, "shape", None) == () and _is_boxed(gpu[place])
        )

        def by_name(values: Sequence[Any]) -> Values:
            return dict(zip(names, values, strict=True))

        def again(feed: Values) -> Values | None:
            # Another run would advance the state, which a move to the CPU must find as it is now.
            session = CpuSession(self._recipe) if self.keeps_state else self._cpu
            with contextlib.suppress(Exception):
                other = Run(LoadedModel.run, names, feed, run.options)
                return by_name(session.run_within(LONGEST_RUN, other))
            return None

        feed = {name: plain(value) for name, value in run.feed.items()}
        findings = rule.judge(feed, by_name(as_scalars(gpu, scalars)), by_name(cpu), again)
        # No input would tell more of a random output, so it does not hold back the others' pass.
        telling = [
            finding
            for finding in findings
            if Mark.CHANCE not in rule.mark(finding.name) or finding.verdict is Verdict.WRONG
        ]
        worst = max(telling or findings, key=lambda finding: finding.verdict)
        if worst.verdict is Verdict.AGREES and run.is_a_warm_up:
            return Judgement(Verdict.UNTELLING, "warm() has made its input up", answer, scalars)
        return Judgement(worst.verdict, str(worst), answer, scalars)

    def _names(self, run: Run) -> list[str]:
        return list(run.output_names or (output.name for output in self._outputs))

    @cached_property
    def _rule(self) -> Rule:
        with self._recipe.source.again() as (model, _):
            return Rule(trace(read_graph_of(model), self._precision))

    @cached_property
    def _scalars(self) -> set[str]:
        with contextlib.suppress(ModelChanged, ValueError), self._recipe.source.again() as source:
            return {each.name for each in read_graph_of(source[0]).outputs if each.shape == ()}
        return set()


def as_scalars(outputs: Sequence[Any], places: Sequence[int]) -> list[Any]:
    mended = list(outputs)
    for place in places:
        if _is_boxed(value := mended[place]) and isinstance(array := plain(value), np.ndarray):
            scalar = array.reshape(()).copy()
            is_array = isinstance(value, np.ndarray)
            mended[place] = scalar if is_array else onnxruntime.OrtValue.ortvalue_from_numpy(scalar)
    return mended


def _is_boxed(value: Any) -> bool:
    """MIGraphX has no scalars. It gives one the shape (1,), or (1, 1) after some operators."""
    return not isinstance(value, list) and set(runs.shape_of(value)) == {1}
