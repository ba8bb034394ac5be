"""Repeats a call that was refused memory, or that overlapped one that was.

    RELIEVE -> DRAIN -> REPEAT -> DONE
       ^         ^        | |
       |         +--------+ |    its model was retired before it could run
       +--------------------+    it was refused again

It ends at the latest with an exclusive try on a fresh model, which no other call has seen.
"""

import enum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ortrocm.loading import unloading
from ortrocm.loading.loaded_model import STALE
from ortrocm.loading.owner import LONG_WAIT, Attempt
from ortrocm.memory import out_of_memory
from ortrocm.memory.out_of_memory import Shortage
from ortrocm.model.source import ModelChanged

if TYPE_CHECKING:
    from ortrocm.loading.gpu_owner import GpuOwner

T = TypeVar("T")

# Seconds to wait for the calls on a failed model, which stop at their next allocation.
_BRIEF_WAIT = 1


class State(enum.Enum):
    RELIEVE = enum.auto()  # evict other models, or give up
    DRAIN = enum.auto()  # wait until the session's failed models have been freed
    REPEAT = enum.auto()  # load the model if need be, and run exclusively
    DONE = enum.auto()


class Retry(Generic[T]):
    """The caller holds the owner's lock and no lease, so its failed model is in nobody's way."""

    _result: T

    def __init__(
        self, owner: "GpuOwner", attempt: Attempt[T], arguments: tuple[Any, ...], shortage: Shortage
    ) -> None:
        self._owner, self._attempt, self._arguments = owner, attempt, arguments
        self._shortage, self._relief = shortage, unloading.Relief(owner)
        self._patience: float = _BRIEF_WAIT
        self._drained = False  # waiting any longer would free nothing more
        self._final = False  # the latest try had all the room that this session can make

    def run(self) -> T:
        steps = {State.RELIEVE: self._relieve, State.DRAIN: self._drain, State.REPEAT: self._repeat}
        state = State.RELIEVE
        while state is not State.DONE:
            state = steps[state]()
        return self._result

    def _relieve(self) -> State:
        owner, shortage = self._owner, self._shortage
        obstacle = None if owner.loaded else owner.reload_obstacle()
        if not (obstacle or shortage.is_hopeless(owner.account)):
            helped = self._relief.helps(shortage, patient=self._final)
            if shortage.repeatable and (helped or not self._final):
                return State.DRAIN
        remark = str(ModelChanged(obstacle)) if obstacle else ""
        raise out_of_memory.explain(shortage, owner.account, remark) from shortage.error

    def _drain(self) -> State:
        self._drained = self._owner.make_room(self._patience) or self._patience == LONG_WAIT
        return State.REPEAT

    def _repeat(self) -> State:
        owner = self._owner
        with owner.model_for_retry() as (model, is_fresh):
            if is_fresh:
                self._patience = LONG_WAIT
            following = State.DRAIN
            try:
                if not model.retired:
                    self._result = self._attempt(model, True, *self._arguments)
                    return State.DONE
            except STALE:
                owner.replace_stale(model)
            except Exception as error:
                if not (shortage := owner.shortage_in(model, error)):
                    raise
                self._shortage, following = shortage, State.RELIEVE
        self._final = (is_fresh and self._drained) or not model.retired
        return following
