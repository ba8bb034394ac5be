"""The last step of a run: if this is a program's first answer, compare it with the CPU's.

A program is what serves one set of input shapes. It is on trial until an answer agrees, until it is
condemned, or until further checks would be of no use. docs/verification.md has the whole policy.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ortrocm.compiling.cache_key import format_shapes
from ortrocm.compiling.passes import Passes
from ortrocm.loading.cpu_session import CpuSession, CpuUnavailable
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.owner import LONG_WAIT
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.request import Method, Run
from ortrocm.loading.runs import run_feed
from ortrocm.model.feeds import is_made_up
from ortrocm.shapes.chunks import PaddingDiffered
from ortrocm.verification.failure import GpuFailure, how_to_look, migraphx_failure, provider_failure
from ortrocm.verification.judge import Judge, Judgement, as_scalars
from ortrocm.verification.rule import Verdict
from ortrocm.verification.tensors import plain
from ortrocm.verification.trial import SUSPECTS_TO_CONDEMN, Key, Trial, fingerprint

log = logging.getLogger(__name__)

_NOTES_SHOWN = 3


@dataclass(frozen=True)
class Reshaped:
    """What the GPU runs in place of the caller's run, and how its outputs become the caller's."""

    run: Run
    cut_back: Callable[[Any], Any]
    padded_axes: tuple[str, ...]


class AnswerCheck:
    def __init__(
        self,
        recipe: Recipe,
        cpu: CpuSession,
        attributes: Mapping[str, Any],
        *,
        compares: bool,
        unasked: bool,
    ) -> None:
        """`attributes` are those of ONNX Runtime's session.

        `unasked`: the model is on MIGraphX although the program did not name it. Such a program is
        owed all that the CPU would give it. One that names it may count on what it gives on stock.
        """
        self._recipe, self._cpu, self._unasked = recipe, cpu, unasked
        self._judge = Judge(recipe, cpu, attributes)
        self._off = self._judge.obstacle if compares else "verify is off"
        self._mends_scalars = unasked and self._judge.may_give_scalars
        self._tells_programs_apart = self._mends_scalars or not self._off
        sizes = (size for each in attributes["_inputs_meta"] for size in each.shape or [None])
        self._has_one_program = all(isinstance(size, int) for size in sizes)
        # The programs that are past their trial, and the places of the outputs to make scalars.
        self._settled: dict[Key, tuple[int, ...]] = {}
        self._trials: dict[Key, Trial] = {}
        self._suspects: set[int] = set()  # Inputs, since the last agreement of any program.
        self._suspect_trials: dict[Key, Trial] = {}  # Each stays until it has an agreement.
        self._notes: dict[object, str] = {}
        self._checking = threading.RLock()
        self._answered = False

    def run(self, call: Callable[..., Any], run: Run, reshaped: Reshaped | None = None) -> Any:
        """The GPU's answer, or the CPU's where they differ. GpuFailure means: leave the GPU.

        `call` makes an attempt under a lease, as Lifecycle.call does.
        """
        on_gpu = reshaped.run if reshaped else run
        # An answer that agrees unpadded, or padded along other axes, says nothing of this padding.
        key = (*_key(on_gpu), "padded", *reshaped.padded_axes) if reshaped else _key(run)
        if run.is_doubted and self._settled.pop(key, None) is not None:
            self._trials.pop(key, None)
        scalars = self._settled.get(key) if self._tells_programs_apart else ()
        attempt = functools.partial(self._serve, run.method) if scalars is None else run.method
        shapes = list(on_gpu.shapes.values())
        try:
            outputs = call(run_feed, attempt, run.output_names, on_gpu.feed, run.options, shapes)
        except Exception as error:
            if not reshaped:  # The exact shape is tried first.
                self.ask_the_cpu(error, run)
            raise
        if scalars is None:
            outputs, passes = outputs
            outputs = reshaped.cut_back(outputs) if reshaped else outputs
            if passes:
                fresh = Trial(key, on_gpu.shapes, is_padded=bool(reshaped))
                outputs = self._first_answer(fresh, passes, run, outputs)
        elif scalars or reshaped:
            outputs = as_scalars(reshaped.cut_back(outputs) if reshaped else outputs, scalars)
        self._answered = True
        return outputs

    def lets_through(self, run: Run) -> bool:
        """Whether the answers to such runs are neither compared nor mended, from now on."""
        return not self._tells_programs_apart or self._settled.get(_key(run)) == ()

    def ask_the_cpu(self, error: Exception, run: Run) -> None:
        """Raises GpuFailure if this error is MIGraphX's own, and the CPU answers the same feed."""
        reason = migraphx_failure(error)
        # With RunOptions the cause could be a `terminate` that has been taken back since.
        if self._unasked and not self._answered and run.options is None:
            reason = reason or provider_failure(error)
        if not reason or self._judge.obstacle or self._has_diverged() or not run.is_on_the_host:
            return
        try:
            answer = self._cpu.run(run)
        except Exception as refusal:
            log.debug("Staying on the GPU, since the CPU fails too: %s", refusal)
            return
        raise GpuFailure(self._explained(reason, run), answer) from error

    def notes(self) -> list[str]:
        """The lines for the plan."""
        if self._off:
            return [f"answers: not checked, because {self._off}"]
        notes = list(self._notes.copy().values())
        lines = ["the first of each shape are compared with the CPU's", *notes[-_NOTES_SHOWN:]]
        lines += [f"and so for {len(notes) - _NOTES_SHOWN} more"] * (len(notes) > _NOTES_SHOWN)
        return [f"answers: {line}" for line in lines]

    def note_unchecked(self, way: str) -> None:
        self._notes[way] = f"not checked in runs through {way}"

    def _serve(self, method: Method, model: LoadedModel, *arguments: Any) -> tuple[Any, Any]:
        """Only during a run's own turn on the model is its program sure to be the current one."""
        outputs = method(model, *arguments)
        if model.account is not self._recipe.account:  # The session has left this GPU meanwhile.
            return outputs, None
        return outputs, model.programs.passes() if model.programs else Passes()

    def _first_answer(self, fresh: Trial, passes: Passes, run: Run, outputs: Any) -> Any:
        """`fresh` becomes the trial of such runs, unless they have one already."""
        key = fresh.key
        declared = self._judge.declared_scalars(run, outputs) if self._mends_scalars else ()
        outputs = as_scalars(outputs, declared)
        subject = key, self._mends_scalars, declared
        if self._off or (key not in self._trials and not run.is_doubted and passes.has(subject)):
            self._settled[key] = declared
            return outputs
        fresh.scalars, fresh.store_pass = declared, functools.partial(passes.add, subject)
        trial = self._trials.setdefault(key, fresh)
        # Inputs on the GPU are not compared, so they must not be downloaded.
        on_host = run.feed if run.is_on_the_host else {}
        seen = fingerprint({name: plain(value) for name, value in on_host.items()})
        if trial.condemned or run.is_doubted or trial.wants(seen):
            with self._turn():
                if trial.condemned:
                    raise GpuFailure(trial.condemned)
                if key not in self._settled and (answer := self._check(trial, seen, run, outputs)):
                    return answer
        elif self._is_fruitless(trial):
            with self._turn():  # Another thread may be about to find it suspect.
                if self._is_fruitless(trial):
                    self._settle(trial)
        elif self._unasked and trial.verdicts[seen] is Verdict.UNCLEAR and not self._has_diverged():
            with contextlib.suppress(CpuUnavailable):  # The two are known to differ on this input.
                self._cpu.check_room()
                return self._cpu.run(run)
        return as_scalars(outputs, self._settled.get(key, trial.scalars))

    def _check(self, trial: Trial, seen: int, run: Run, outputs: Any) -> Any:
        """The CPU's answer, if the caller is to have that."""
        was_suspect = bool(self._suspicion(trial))
        try:
            if self._has_diverged():
                raise CpuUnavailable("the model keeps state, so only its first answer can be")
            judgement = self._judge.compare(run, outputs, owed=was_suspect or run.is_doubted)
        except CpuUnavailable as reason:
            if was_suspect:  # Nothing can clear it any more.
                self._condemn(trial, run, None)
            self._notes[trial.key] = f"not checked for {_shapes(run)}, because {reason}"
            self._settle(trial)
            return None
        if trial.is_padded and judgement.verdict >= Verdict.SUSPECT:
            raise PaddingDiffered(judgement.reason)  # The exact shape shows whose fault it is.
        self._record(trial, seen, run, judgement)
        if self._is_to_be_condemned(trial, seen, judgement, was_suspect):
            self._condemn(trial, run, judgement.answer)
        if judgement.verdict is Verdict.AGREES or self._is_fruitless(trial):
            self._settle(trial)
        return judgement.answer if judgement.verdict >= Verdict.UNCLEAR else None

    def _record(self, trial: Trial, seen: int, run: Run, judgement: Judgement) -> None:
        key, shapes, verdict = trial.key, _shapes(run), judgement.verdict
        log.debug("The check of %s for %s: %s", self._recipe.source.label, shapes, verdict.name)
        trial.record(seen, verdict)
        self._answered |= verdict is not Verdict.WRONG
        if self._mends_scalars and judgement.scalars:
            # The model does not declare these, so a session that skipped the check would miss them.
            trial.scalars, trial.store_pass = trial.scalars + judgement.scalars, None

        if verdict is Verdict.AGREES:
            self._suspects.clear()
            self._suspect_trials.pop(key, None)
            self._notes.pop(key, None)
            if trial.store_pass and not is_made_up(run.feed):
                trial.store_pass()
        elif verdict >= Verdict.SUSPECT:
            self._notes[key] = f"suspect for {shapes}, so the CPU's was given: {judgement.reason}"
            self._suspects.add(seen)
            trial.suspicion, self._suspect_trials[key] = judgement.reason, trial
        elif not trial.suspects:
            self._notes[key] = f"cannot judge {shapes}, since {judgement.reason}"

    def _suspicion(self, trial: Trial) -> str:
        """Why its program is suspect, in this trial or in another, if it is."""
        suspect = self._suspect_trials.copy().values()
        return next((each.suspicion for each in suspect if each.program == trial.program), "")

    def _is_fruitless(self, trial: Trial) -> bool:
        """After a suspect answer, only an agreement clears a program."""
        return trial.has_had_enough and not self._suspicion(trial)

    def _is_to_be_condemned(
        self, trial: Trial, seen: int, judgement: Judgement, was_suspect: bool
    ) -> bool:
        """A suspect program is never trusted for want of further checks."""
        if judgement.verdict is Verdict.WRONG:
            return True
        if judgement.answer is None:  # The caller would get an answer that is known to be wrong.
            return trial.verdicts[seen] is Verdict.SUSPECT
        if judgement.verdict is Verdict.AGREES or not self._suspicion(trial):
            return False
        is_last_check = self._has_diverged() or (was_suspect and not self._judge.has_time)
        return is_last_check or self._count_suspects(trial) >= SUSPECTS_TO_CONDEMN

    def _count_suspects(self, trial: Trial) -> int:
        return max(trial.suspects, len(self._suspects))

    def _condemn(self, trial: Trial, run: Run, answer: Any) -> NoReturn:
        suspects = 1 if Verdict.WRONG in trial.verdicts.values() else self._count_suspects(trial)
        count = f" on {suspects} inputs" if suspects > 1 else ""
        why = trial.suspicion or self._suspicion(trial)
        reason = f"{self._recipe.managed[0].name} answers wrongly{count}: {why}"
        trial.condemned = self._explained(reason, run)
        raise GpuFailure(trial.condemned, answer)

    def _settle(self, trial: Trial) -> None:
        self._settled[trial.key] = trial.scalars
        if self._has_one_program:
            self._cpu.drop()

    def _has_diverged(self) -> bool:
        """Whether the GPU's model has a state that a fresh one on the CPU would lack."""
        return self._judge.keeps_state and self._answered

    def _explained(self, reason: str, run: Run) -> str:
        return f"{reason}. {how_to_look(self._recipe, run.shapes)}"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Threads that race a check wait for its result, and are mostly spared their own.

        The holder may be in a finalizer that waits for this very thread, so the wait has an end.
        """
        taken = self._checking.acquire(timeout=LONG_WAIT)
        try:
            yield
        finally:
            if taken:
                self._checking.release()


def _key(run: Run) -> Key:
    """Stored passes are named by it."""
    return (*(run.output_names or ()), None, *run.feed, *run.shapes.values())


def _shapes(run: Run) -> str:
    return format_shapes(tuple(run.shapes.items())) or "no input"
