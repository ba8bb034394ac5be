"""Runs a model, and then parts of it, on the GPU and on the CPU, for `ortrocm verify`."""

import contextlib
import functools
import importlib.util
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from ortrocm import settings
from ortrocm.errors import OrtRocmError, ProviderError
from ortrocm.loading.cpu_session import for_second_session, load_on_cpu
from ortrocm.model.graph import Graph, read_graph_of
from ortrocm.ort import c_api
from ortrocm.providers.options import normalised
from ortrocm.providers.precision import coarsest_precision
from ortrocm.session.inference_session import InferenceSession
from ortrocm.verification import inputs
from ortrocm.verification.failure import migraphx_failure, provider_failure
from ortrocm.verification.result import (
    CANNOT_JUDGE,
    DIFFERENT,
    SAME,
    ComparedOutput,
    FaultyNode,
    Verification,
)
from ortrocm.verification.rule import Finding, Rule, Tolerance, Values, Verdict
from ortrocm.verification.sensitivity import Mark, trace

if TYPE_CHECKING:
    from ortrocm.verification.cases import Case

# Is told what is about to be compiled, how many compiles are done, and how many there may be.
Progress = Callable[[str, int, int], object]

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_DEFAULT_TOLERANCE = Tolerance(rtol=1e-5, atol=1e-5)  # For the one that a user leaves out.
_NEEDS_ONNX = "needs the onnx package. Run `pip install onnx`."


class _NoAnswer(Exception):
    """ONNX Runtime could not load or run a model."""


@dataclass(frozen=True)
class _Outcome:
    findings: list[Finding] = field(default_factory=list)
    failure: str | None = None  # Why the GPU gave no answer.
    random: bool = False  # Whether any output is.

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: finding.verdict)

    @property
    def verdict(self) -> str:
        if self.failure or self.worst.verdict >= Verdict.SUSPECT:
            return DIFFERENT
        telling = any(finding.verdict is Verdict.AGREES for finding in self.findings)
        sure = telling and not self.random and self.worst.verdict <= Verdict.UNTELLING
        return SAME if sure else CANNOT_JUDGE

    @property
    def reason(self) -> str:
        if self.failure:
            return f"the GPU gives no answer: {self.failure}"
        return "the outputs agree" if self.verdict == SAME else str(self.worst)


class Verifier:
    def __init__(
        self,
        model: str | bytes | os.PathLike[str],
        rtol: float | None,
        atol: float | None,
        case_folder: str | os.PathLike[str] | None,
        keywords: Mapping[str, Any],
        progress: Progress = lambda *_: None,
    ) -> None:
        if setting := settings.cpu_setting(keywords.get("device")):
            raise ValueError(f"{setting}='cpu' leaves no GPU to be compared with the CPU.")
        self._model = model if isinstance(model, bytes) else os.fspath(model)
        self._tolerance = _tolerance(rtol, atol)
        self._folder = None if case_folder is None else _unused(Path(case_folder))
        self._keywords = {
            **keywords,
            "require_gpu": True,
            "verify": False,
            "while_compiling": "wait",
        }
        options = self._keywords.pop("sess_options", None) or onnxruntime.SessionOptions()
        self._options = for_second_session(options)
        named = normalised(keywords.get("providers"), keywords.get("provider_options"))
        self._precision = coarsest_precision({k: v for o in named.values() for k, v in o.items()})
        self._progress, self._done, self._total = progress, 0, 1
        self.feed: Values = {}
        self.where: str | None = None  # The provider and the GPU, once one has loaded a model.
        self.saved: Case | None = None

    def verify(self, feed: Values | None, shapes: Mapping[str, Sequence[int]]) -> Verification:
        if feed is not None and shapes:
            raise ValueError("Shapes are for made-up inputs. Give the inputs or shapes, not both.")
        graph = _graph_of(self._model)
        try:
            cpu = self._on_cpu(self._model)
            self.feed, expected = _first_answered(cpu, feed, shapes)
        except _NoAnswer as error:
            return Verification(CANNOT_JUDGE, (), None, f"the CPU gives no answer: {error}")
        self._begin("Running the whole model")
        outcome = self._compare(self._model, graph, self.feed, cpu, expected)
        del cpu, expected

        outputs, node = tuple(map(_shown, outcome.findings)), None
        unclear = any(finding.verdict is Verdict.UNCLEAR for finding in outcome.findings)
        if outcome.verdict != DIFFERENT and not unclear:
            return Verification(outcome.verdict, outputs, None, outcome.reason)
        if not importlib.util.find_spec("onnx"):
            reason = f"{outcome.reason}. The search for a node at fault {_NEEDS_ONNX}"
            return Verification(outcome.verdict, outputs, None, reason)

        from ortrocm.verification.cases import Case

        folder = c_api.config_entry(self._options, _WEIGHTS_FOLDER)
        case, reason = Case.load(self._model, self.feed, folder or ""), outcome.reason
        exact_feed = False
        if outcome.verdict != DIFFERENT and (seen := self._past_jumps(case)):
            (case, outcome), exact_feed = seen, True
            reason += f". With the CPU's input to each such operator, {outcome.reason}"
        if outcome.verdict == DIFFERENT:
            node = self._search(case, outcome, exact_feed)
        return Verification(outcome.verdict, outputs, node, reason)

    def _past_jumps(self, case: "Case") -> "tuple[Case, _Outcome] | None":
        from ortrocm.verification import search

        if not trace(case.graph).jumps:
            return None
        self._total += 1
        self._begin("Looking behind discontinuous operators")
        case = search.past_jumps(case, self._answer_of) or case
        outcome = self._try(case, exact_feed=True)
        return (case, outcome) if outcome and not outcome.failure else None

    def _search(self, case: "Case", outcome: _Outcome, exact_feed: bool) -> FaultyNode | None:
        from ortrocm.verification import search

        def fails(part: "Case") -> bool:
            """In the same way. Cutting a model may bring out another fault, which would mislead."""
            self._begin(f"Trying {len(part.steps):,} of {len(case.steps):,} nodes")
            tried = self._try(part, exact_feed)
            if not tried or tried.verdict != DIFFERENT:
                return False
            return bool(tried.failure) == bool(outcome.failure)

        self._total += search.most_tries(case) * (2 if self._folder else 1)
        index, beginning = search.first_fault(case, fails)
        if self._folder:
            self.saved = search.smallest(beginning, fails, self._answer_of)
            self.saved.save(self._folder, self._answer_of(self.saved) or {})
        if index is None:
            return None
        node = case.graph.nodes[index]
        return FaultyNode(index, node.name, node.op_type, tuple(filter(None, node.outputs)))

    def _try(self, case: "Case", exact_feed: bool) -> _Outcome | None:
        """None if it tells nothing, as when the provider takes no node of so small a part."""
        with contextlib.suppress(_NoAnswer, OrtRocmError), case.loadable() as model:
            cpu = self._on_cpu(model)
            expected = _answer(cpu, case.feed)
            return self._compare(model, case.graph, case.feed, cpu, expected, exact_feed)
        return None

    def _compare(
        self,
        model: str | bytes,
        graph: Graph,
        feed: Values,
        cpu: Any,
        expected: Values,
        exact_feed: bool = False,
    ) -> _Outcome:
        try:
            with _failures(), InferenceSession(model, self._options, **self._keywords) as session:
                self.where = f"{session.plan.provider} on {session.plan.device}"
                session.disable_fallback()
                answer = _answer(session, feed)
        except _NoAnswer as error:
            return _Outcome(failure=str(error))
        for name, value in expected.items():  # MIGraphX has no scalars, and sessions mend that.
            if getattr(value, "shape", None) == () and np.size(answer[name]) == 1:
                answer[name] = np.reshape(answer[name], ())
        rule = Rule(trace(graph, self._precision, exact_feed=exact_feed), self._tolerance)
        findings = rule.judge(feed, answer, expected, functools.partial(_answer_if_any, cpu))
        return _Outcome(findings, random=any(Mark.CHANCE in rule.mark(name) for name in expected))

    def _on_cpu(self, model: str | bytes) -> Any:
        disabled = set(self._keywords.get("disabled_optimizers") or ())
        with _failures():
            return load_on_cpu(model, self._options, disabled)

    def _answer_of(self, case: "Case") -> Values | None:
        with contextlib.suppress(_NoAnswer), case.loadable() as model:
            return _answer(self._on_cpu(model), case.feed)
        return None

    def _begin(self, step: str) -> None:
        self._progress(step, self._done, self._total)
        self._done += 1


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except ProviderError as error:  # In place of a move to the CPU, or for want of a GPU.
        cause = error.__cause__ or error
        if reason := migraphx_failure(cause) or provider_failure(cause):
            raise _NoAnswer(reason) from error
        raise
    except Exception as error:
        if type(error) is RuntimeError or type(error).__module__.startswith("onnxruntime"):
            raise _NoAnswer(migraphx_failure(error) or str(error).strip()) from error
        raise


def _answer(session: Any, feed: Values) -> dict[str, Any]:
    with _failures():
        values = session.run(None, feed)
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def _answer_if_any(session: Any, feed: Values) -> Values | None:
    with contextlib.suppress(_NoAnswer):
        return _answer(session, feed)
    return None


def _first_answered(
    cpu: Any, feed: Values | None, shapes: Mapping[str, Sequence[int]]
) -> tuple[Values, Values]:
    """The feed, which is made up if there is none, and the CPU's answer to it."""
    if feed is not None:
        inputs.check_feed(feed, cpu.get_inputs(), cpu.get_overridable_initializers())
        return feed, _answer(cpu, feed)
    for made_up in inputs.made_up_feeds({k: list(v) for k, v in shapes.items()}, cpu.get_inputs()):
        try:
            return made_up, _answer(cpu, made_up)
        except _NoAnswer as error:
            refusal = str(error)
    raise _NoAnswer(f"it refuses made-up inputs, so give real ones. {refusal}")


def _graph_of(model: str | bytes) -> Graph:
    if isinstance(model, str) and not (os.path.isfile(model) and os.path.getsize(model)):
        raise ValueError(f"There is no model in {model!r}.")
    try:
        return read_graph_of(model)
    except ValueError as error:
        name = repr(model) if isinstance(model, str) else "these bytes"
        raise ValueError(f"Cannot verify {name}: {error}.") from None


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    given = {name: value for name, value in (("rtol", rtol), ("atol", atol)) if value is not None}
    for name, value in given.items():
        if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a number from 0 up, like 1e-3, not {value!r}.")
    return _DEFAULT_TOLERANCE._replace(**given) if given else None


def _unused(folder: Path) -> Path:
    """A search takes minutes, so what would stop its case from being saved is said first."""
    if not importlib.util.find_spec("onnx"):
        raise OrtRocmError(f"Saving a case {_NEEDS_ONNX}")
    from ortrocm.verification.cases import CASE_FILES

    if taken := [name for name in CASE_FILES if os.path.lexists(folder / name)]:
        raise ValueError(f"{os.fspath(folder / taken[0])!r} exists. Save the case somewhere else.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"Cannot save a case: {os.fspath(nearest)!r} is no writable folder.")
    return folder


def _shown(finding: Finding) -> ComparedOutput:
    verdict = SAME if finding.verdict is Verdict.AGREES else CANNOT_JUDGE
    verdict = DIFFERENT if finding.verdict >= Verdict.SUSPECT else verdict
    return ComparedOutput(
        finding.name, verdict, finding.reason, finding.relative_error, finding.largest_error
    )
