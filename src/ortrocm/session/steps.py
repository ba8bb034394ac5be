"""The steps of a run on MIGraphX, in their order: padder, compile gate, check of the answer."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy import ndarray

from ortrocm.loading.gpu_owner import GpuOwner
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.request import Method, Run
from ortrocm.loading.runs import run_feed
from ortrocm.session import padding
from ortrocm.session.compile_gate import CompileGate
from ortrocm.shapes.padder import Padder
from ortrocm.verification.check import AnswerCheck, Reshaped


class Steps:
    """Each method takes the owner, since a reference to it would put off freeing its memory."""

    def __init__(self, padder: Padder | None, gate: CompileGate | None, check: AnswerCheck) -> None:
        self.padder, self.gate, self.check = padder, gate, check
        # The latest run's output names, input names and shapes, if no step has work for its like.
        self._steady: tuple[Any, ...] | None = None

    def run(
        self,
        owner: GpuOwner,
        call: Callable[..., Any],
        method: Method,
        output_names: Any,
        feed: Mapping[str, Any],
        run_options: Any,
    ) -> Any:
        """`call` is that of the session's Lifecycle. GpuFailure means: leave the GPU."""
        shapes: list[Any] = []
        for value in feed.values():  # Before Python 3.12 a comprehension costs a call.
            shapes.append(value.shape if type(value) is ndarray else None)
        if (output_names, [*feed], shapes) == self._steady and owner.model:
            try:
                return call(run_feed, method, output_names, feed, run_options, shapes)
            except Exception as error:
                self.check.ask_the_cpu(error, Run(method, output_names, feed, run_options))
                raise

        self._steady = None
        if self.padder and method is LoadedModel.run and self.padder.wants(feed):
            behind = padding.NextSteps(owner, call, self.run_behind_padder)
            return self.padder.run(behind, output_names, feed, run_options)
        run = Run(method, output_names, feed, run_options)
        outputs = self.run_behind_padder(owner, call, run)
        if None not in shapes and self._have_no_work(run):
            self._steady = output_names and list(output_names), [*feed], shapes
        return outputs

    def run_behind_padder(
        self, owner: GpuOwner, call: Callable[..., Any], run: Run, reshaped: Reshaped | None = None
    ) -> Any:
        if self.gate:
            return self.gate.run(owner, self.check, call, run, reshaped)
        return self.check.run(call, run, reshaped)

    def notes(self) -> list[str]:
        """The lines for the plan."""
        lines = [padding.plan_line(self.padder)] if self.padder else []
        return [*lines, *(self.gate.notes() if self.gate else ()), *self.check.notes()]

    def _have_no_work(self, run: Run) -> bool:
        return (
            not (self.padder and self.padder.wants(run.feed))
            and (not self.gate or self.gate.has_just_served(run))
            and self.check.lets_through(run)
        )
