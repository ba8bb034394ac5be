"""Tells from a feed's shapes which program the provider will ask for.

The provider itself cannot be asked: once it has seen new shapes, there is no way back but a reload.
So this learns from its first request, and speaks only for a model in one piece that takes the feed.
A wrong forecast costs a compile and never an answer, since the hooks make each key for themselves.
"""

import dataclasses
import os
import re
from collections.abc import Mapping

from ortrocm.compiling.cache_key import Piece, Variant
from ortrocm.compiling.job import Job

# With these, AMD's plugin and its fork of the provider compile other shapes than the feed's.
_RESHAPES = re.compile(r"dynamic_batch|static_pad|batch_sizes|compile_batches", re.IGNORECASE)


class Forecast:
    def __init__(self, options: Mapping[str, str]) -> None:
        names = [name for name, value in options.items() if value not in ("", "0")]
        names += [name for name in os.environ if name.startswith("ORT_MIGRAPHX_")]
        self._possible = not any(map(_RESHAPES.search, names))
        self._piece: str | None = None
        self._job: Job | None = None

    @property
    def knows_the_steps(self) -> bool:
        """A job has a key, so its steps do not calibrate, and all of a session's are the same."""
        return self._job is not None

    @property
    def sample(self) -> Job | None:
        """The provider's latest job, if others can be told from it."""
        return self._job if self._possible else None

    def note_piece(self, piece: Piece) -> None:
        self._piece = self._piece or piece.digest
        self._possible &= self._piece == piece.digest

    def note_job(self, job: Job) -> None:
        self._job = job

    def give_up(self) -> None:
        self._possible = False

    def variant(self, shapes: Mapping[str, tuple[int, ...]]) -> Variant | None:
        if not (job := self.sample) or not shapes.keys() >= job.piece.inputs.keys():
            return None
        own = tuple((name, shapes[name]) for name in job.piece.inputs)
        return dataclasses.replace(job.variant, shapes=own)
