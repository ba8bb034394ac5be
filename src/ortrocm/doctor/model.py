"""Runs the user's model on the GPU, and compares its answers with the CPU's."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ortrocm import settings
from ortrocm.doctor import child, placement, shell, symptoms, trial, wheels
from ortrocm.doctor.finding import ERROR, Answers, Finding, lines
from ortrocm.providers.options import CPU
from ortrocm.text import printable
from ortrocm.verification.result import CANNOT_JUDGE, DIFFERENT

SECONDS = 900  # for all but compiling, which may take any time
# For open axes after the first. Convolutions need room, and many networks halve theirs five times.
_LENGTHS = (64, 224, 1)
_ACTIVITIES = {
    "run_model": "Running the model on the GPU",
    "log_refusals": "Asking MIGraphX which nodes it refuses",
    "find_length": "Running the model on the CPU",
    "verify_model": "Comparing the GPU with the CPU",
}
_MIGRAPHX_FAILED = re.compile(r"MIGraphX Error|migraphx_\w+: Error|Failed to call function")
_MOVES = (
    "A session that meets this moves to the CPU, with a CpuFallbackWarning. With require_gpu it "
    "raises ProviderError."
)
_UNCHECKED = "A session gives such answers without a word, unless it has verify=True."


class Report(NamedTuple):
    nodes: dict[str, int] | None  # per provider
    answers: Answers | None  # None if they were not compared
    findings: list[Finding]


def check(model: str, progress: child.Progress = lambda _: None) -> Report:
    with _own_cache() as changes:
        return _Examination(model, changes, progress).report()


@contextlib.contextmanager
def _own_cache() -> Iterator[shell.Changes]:
    """The user's cache would hide whether MIGraphX can compile. With none, it would do so twice."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ortrocm-doctor-"))
        except OSError:
            folder = "off"
        theirs = dict.fromkeys(("ORT_MIGRAPHX_MODEL_CACHE_PATH", "ORT_MIGRAPHX_CACHE_DIR"))
        yield {**theirs, "ORTROCM_CACHE_DIR": folder}


@dataclass(frozen=True)
class _Examination:
    model: str
    changes: shell.Changes
    progress: child.Progress

    def report(self) -> Report:
        result = self._call("run_model", _LENGTHS[0])
        if result.failed and "graph" not in result.facts:
            return Report(None, None, [self._failure("Loading", result)])
        if not (nodes := placement.nodes_per_provider(result)):
            cause = f"ONNX Runtime logged no nodes for {printable(self.model)}, so their providers"
            fix = self._command("bench", result)
            return Report(None, None, [Finding("model", ERROR, f"{cause} are unknown.", fix)])
        findings = placement.check(self.model, result, lambda: self._call("log_refusals").output)
        if nodes.keys() == {CPU}:
            return Report(nodes, None, findings)

        # The inputs are made up, so the GPU is blamed only for those that the CPU takes.
        if result.failed and not (symptoms.harmed_gpu(result) or _is_shortage(result)):
            on_cpu = self._call("find_length", _LENGTHS)
            length = on_cpu.facts.get("length")
            if length is None and on_cpu.facts.get("loaded"):
                return Report(nodes, None, [*findings, self._unsuitable_inputs(result)])
            if length not in (None, _LENGTHS[0]):
                result = self._call("run_model", length)
        if result.failed:
            return Report(nodes, None, [*findings, self._failure("Running", result)])
        if settings.session_settings(settings.Keywords(), {}).verify is False:
            return Report(nodes, None, findings)
        answers, about_answers = self._compare(result)
        return Report(nodes, answers, [*findings, *about_answers])

    def _compare(self, run: child.Result) -> tuple[Answers, list[Finding]]:
        result = self._verify(run)
        if result.failed:
            answers = Answers(CANNOT_JUDGE, "the comparison did not finish")
            return answers, [self._known_failure("Comparing the answers of", result)]
        answers = Answers(result.facts["verdict"], result.facts["reason"])
        if answers.verdict != DIFFERENT:
            return answers, []
        cause = lines(
            printable(f"The GPU's answers for {self._named(run)} are wrong: {answers.reason}."),
            _node_at_fault(result),
            _MOVES if placement.is_migraphx(run.facts["provider"]) else _UNCHECKED,
        )
        return answers, [Finding("model", ERROR, cause, self._ways_out(run))]

    def _failure(self, verb: str, result: child.Result) -> Finding:
        if symptoms.recognise(result.evidence) or not _MIGRAPHX_FAILED.search(result.evidence):
            return self._known_failure(verb, result)
        cause = lines(
            f"{verb} {self._named(result)} {result.problem}",
            "MIGraphX compiles small models here, but not this one.",
        )
        if not symptoms.harmed_gpu(result):
            cause = lines(cause, _node_at_fault(self._verify(result)), _MOVES * (not result.death))
        return Finding("model", ERROR, cause, self._ways_out(result))

    def _known_failure(self, verb: str, result: child.Result) -> Finding:
        cause = f"{verb} {self._named(result)} {result.problem}"
        if known := symptoms.recognise(result.evidence):
            return Finding("model", ERROR, lines(cause, known[0].cause), known[1])
        if re.search(r"IR version|[Oo]pset|NOT_IMPLEMENTED|not a registered", result.error):
            advice = "# Export it with an IR version, opset and operators that this release knows."
        elif re.search(r"INVALID_(PROTOBUF|GRAPH)|NO_SUCHFILE|[Ee]xternal|file_size", result.error):
            advice = "# Fetch or export the model again, with any external weights beside it."
        else:
            fix = lines("# See what HIP says:", f"AMD_LOG_LEVEL=3 {self._command('bench', result)}")
            cause = lines(cause, wheels.mismatch(), trial.unknown(result))
            return Finding("model", ERROR, cause, fix)
        again = f"ortrocm doctor --model {shell.path(self.model)}"
        return Finding("model", ERROR, cause, lines(f"{advice} Then:", again))

    def _unsuitable_inputs(self, result: child.Result) -> Finding:
        cause = lines(
            f"Running {self._named(result)} {result.problem}",
            "It fails on the CPU too, so the inputs that the doctor made up may not suit it. "
            "Whether it runs on the GPU is not known.",
        )
        fix = lines("# Put in shapes that it takes:", self._command("bench", result))
        return Finding("model", ERROR, cause, fix)

    def _ways_out(self, result: child.Result) -> str:
        return lines(
            "# Export the model without that node, or with fixed shapes, float32 or float16.",
            '# Until then, device="cpu" spares a session the compile and the warning.',
            "# For a bug report, this writes the smallest model that still fails:",
            f"{self._command('verify', result)} --save-case case",
        )

    def _verify(self, run: child.Result) -> child.Result:
        return self._call("verify_model", run.facts.get("shapes", {}))

    def _call(self, function: str, *arguments: object) -> child.Result:
        self.progress(_ACTIVITIES[function])
        return child.call(
            trial.TRIALS,
            function,
            os.path.abspath(self.model),
            *arguments,
            timeout=SECONDS,
            changes=self.changes,
            progress=self.progress,
        )

    def _named(self, result: child.Result) -> str:
        given = result.facts.get("shapes", {}).items()
        shapes = ", ".join(f"{name}={shape}" for name, shape in given)
        return printable(f"{self.model} with {shapes}" if shapes else self.model)

    def _command(self, name: str, result: child.Result) -> str:
        shapes = result.facts.get("shapes", {}).items()
        given = (f"{each}={'x'.join(map(str, shape))}" for each, shape in shapes if shape)
        flags = (f"--shape {shell.quote(text)}" for text in given)
        return " ".join(["ortrocm", name, shell.path(self.model), *flags])


def _is_shortage(result: child.Result) -> bool:
    return result.error.startswith("OutOfMemoryError")


def _node_at_fault(verification: child.Result) -> str:
    if node := verification.facts.get("node"):
        return printable(f"The first node at fault is {node}.")
    if verification.failed:
        return f"The search for the node at fault {verification.problem}"
    return printable(f"No node was found at fault: {verification.facts['reason']}")
