"""Chooses the sizes of programs. Each must be needed, or be earned.

The first is the first feed's own. A feed that none covers gets one from a coarse ladder, which
covers all that has been seen. A tighter one is compiled only when the time that it would have saved
has passed the time of a compile, or if it is a rung that the order of the feeds passed over. A
program that is not loaded is loaded once that would have saved the time of a load.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

Program = tuple[int, ...]  # A size for each axis that is padded.

MOST_PROGRAMS = 8
# A chunk from the ladder has about this many elements along the padded axes, such as 2 rows of 128
# tokens. Small chunks waste few rows, and a stream of large batches soon earns larger ones.
_CHUNK = 256
_BATCH_LADDER = (8, 32, 128, 512, 2048)
_LENGTH_LADDER = (128, 512, 2048, 8192, 32768)
_LAUNCH_SECONDS = 0.0001  # No run is taken to cost less than this, however small it is.
# A rung that was passed over is compiled after this many feeds have cost this many times as much.
_MISSES, _WASTE = 16, 1.5
_MOST_REMEMBERED, _MOST_TALLIED, _MOST_CANDIDATES = 64, 4096, 64


class Prices(NamedTuple):
    """In seconds."""

    compile: float
    load: float


class Scale(NamedTuple):
    """What the choice must know of an axis."""

    limit: float
    is_batch: bool  # It comes first in the inputs, and so is often small.
    splits: bool  # This holds for one axis at most.

    def rung(self, size: int) -> int:
        rung = self._ladder[0]
        while rung < size:
            rung *= 4
        return int(min(rung, self.limit))

    def rungs_above(self, size: int) -> int:
        rungs = () if self.splits else {min(rung, self.limit) for rung in self._ladder}
        return sum(rung > self.rung(size) for rung in rungs)

    def rounded(self, size: int) -> int:
        """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
        power = 1 << (size - 1).bit_length()
        return int(min(power * 3 // 4 if power * 3 // 4 >= size else power, self.limit))

    @property
    def _ladder(self) -> tuple[int, ...]:
        return _BATCH_LADDER if self.is_batch else _LENGTH_LADDER


def ladder_program(scales: Sequence[Scale], sizes: Program) -> Program:
    pairs = list(zip(scales, sizes, strict=True))
    row = math.prod(scale.rung(size) for scale, size in pairs if not scale.splits)
    rows = max(_CHUNK // row, 1)
    return tuple((rows if size > 1 else 1) if s.splits else s.rung(size) for s, size in pairs)


class Choice:
    """The programs for feeds that differ only along padded axes. It is not thread-safe."""

    def __init__(self, scales: Sequence[Scale]) -> None:
        self._scales = scales
        self._programs: dict[Program, bool] = {}  # Whether each is known to be compiled.
        self._failed: set[Program] = set()
        self._largest: Program = (1,) * len(scales)
        self._climbed: set[Program] = set()  # The rungs that the ladder has given a program.
        self._misses: Counter[Program] = Counter()  # The feeds that wanted each other rung.
        self._has_run: set[Program] = set()
        self._rate: float | None = None  # The fewest seconds that a unit of work has taken.
        self._lost: dict[Program, float] = {}  # The seconds lost because each was not loaded.
        self._tally: Counter[Program] = Counter()  # The feeds since a program was last earned.
        self._spent = self._review_at = 0.0

    def choose(
        self, sizes: Program, is_loaded: Callable[[Program], bool], prices: Prices
    ) -> Program:
        self._largest = tuple(map(max, sizes, self._largest))
        usable = [program for program in self._programs if self._covers(program, sizes)]
        if not usable:
            return self._add(self._new_cover(sizes) if self._programs or self._failed else sizes)
        usable.sort(key=lambda program: (self._seconds(program, sizes), math.prod(program)))
        loaded = next(filter(is_loaded, usable), None)
        if loaded:
            self._programs[loaded] = True
        best = next((program for program in usable if self._programs[program]), usable[0])
        seconds = self._seconds(best, sizes)
        if new := self._missed_rung(sizes, seconds) or self._earn(sizes, seconds, prices.compile):
            return new
        if loaded and loaded != best:
            lost = self._seconds(loaded, sizes) - seconds
            self._lost[best] = self._lost.get(best, 0) + lost
            if self._lost[best] < prices.load:
                return loaded
        self._lost.pop(best, None)
        return best

    def note_compiled(self, program: Program) -> None:
        self._add(program)
        self._programs[program] = True

    def note_run(self, program: Program, seconds: float) -> None:
        """A program's first run has waited for its compile or its check, and so does not count.

        A later one may also have waited for something, so only the fastest does.
        """
        self.note_compiled(program)
        if program in self._has_run:
            self._rate = min(self._rate or math.inf, seconds / math.prod(program))
        self._has_run.add(program)

    def note_failed(self, program: Program) -> None:
        """No feed is padded to it again, and no larger one is tried."""
        self._programs.pop(program, None)
        self._failed.add(program)

    def forget_unless_compiled(self, program: Program) -> None:
        if not self._programs.get(program):
            self._programs.pop(program, None)

    def _add(self, program: Program) -> Program:
        if program not in self._failed:
            self._programs.setdefault(program, False)
        if len(self._programs) > _MOST_REMEMBERED:
            del self._programs[next(iter(self._programs))]
        return program

    def _new_cover(self, sizes: Program) -> Program:
        for covered in (self._stretched(), self._largest, sizes):
            if self._may_work(program := ladder_program(self._scales, covered)):
                self._climbed.add(self._rung_of(program))
                return program
        return self._rounded(sizes) if self._may_work(self._rounded(sizes)) else sizes

    def _stretched(self) -> Program:
        """The sizes so far, raised where that leaves enough places to climb two rungs at a time."""
        sizes = list(self._largest)
        for program in self._climbed:
            sizes = list(map(max, sizes, program))
        above = list(map(Scale.rungs_above, self._scales, sizes))
        lacking = len(self._programs) + 1 + sum(-(-count // 2) for count in above) - MOST_PROGRAMS
        odd = [axis for axis, count in enumerate(above) if count % 2]
        for axis in odd[:lacking] if 0 < lacking <= len(odd) else ():
            sizes[axis] = self._scales[axis].rung(sizes[axis]) + 1
        return tuple(sizes)

    def _missed_rung(self, sizes: Program, seconds: float) -> Program | None:
        """If a long feed came early, the short ones get the program that they would have had."""
        if not self._climbed:
            return None
        program = ladder_program(self._scales, sizes)
        rung = self._rung_of(program)
        if rung in self._climbed or seconds < _WASTE * self._seconds(program, sizes):
            return None
        self._misses[rung] += 1
        if self._misses[rung] < _MISSES or not (self._may_work(program) and self._has_room()):
            return None
        self._climbed.add(rung)
        self._start_tally()
        return self._add(program)

    def _rung_of(self, program: Program) -> Program:
        """Any number of rows will do where the batch is split."""
        return tuple(1 if s.splits else n for s, n in zip(self._scales, program, strict=True))

    def _may_work(self, program: Program) -> bool:
        return not any(all(map(operator.ge, program, failed)) for failed in self._failed)

    def _rounded(self, sizes: Program) -> Program:
        return tuple(map(Scale.rounded, self._scales, sizes))

    def _earn(self, sizes: Program, seconds: float, price: float) -> Program | None:
        """A new program for this feed, if the recent feeds would have paid for it."""
        if len(self._tally) >= _MOST_TALLIED:
            self._start_tally()
        self._tally[sizes] += 1
        self._spent += seconds
        if self._spent < max(self._review_at, price):  # Nothing can save more than was spent.
            return None
        savings = self._savings() if self._has_room() else {}
        best = max(savings, key=savings.__getitem__, default=None)
        if best is None or savings[best] < price:
            self._review_at = self._spent + max(price - savings.get(best or (), 0), price / 10)
            return None
        if not self._covers(best, sizes):
            self._review_at = self._spent + price / 100
            return None
        self._start_tally()
        return self._add(best)

    def _start_tally(self) -> None:
        self._tally.clear()
        self._spent = self._review_at = 0

    def _has_room(self) -> bool:
        """Places are kept for all the rungs that larger feeds may still need."""
        rungs = sum(map(Scale.rungs_above, self._scales, self._largest))
        top = ladder_program(self._scales, self._largest)
        rungs += not any(self._covers(program, top) for program in self._programs)
        return len(self._programs) + rungs < MOST_PROGRAMS

    def _savings(self) -> dict[Program, float]:
        """The seconds that each of some likely programs would have saved on the tallied feeds."""
        feeds, counts = numpy.array(list(self._tally)).T, numpy.array(list(self._tally.values()))

        def seconds(program: Program) -> Any:
            return numpy.where(
                self._covers(program, feeds), self._seconds(program, feeds), math.inf
            )

        rounded: Counter[Program] = Counter()
        for sizes, count in self._tally.items():
            rounded[self._rounded(sizes)] += count * math.prod(sizes)
        likely = [*self._tally.most_common(4), *rounded.most_common(_MOST_CANDIDATES)]
        now = functools.reduce(numpy.minimum, map(seconds, self._programs))
        now = numpy.where(now < math.inf, now, 0)  # The program that served it has failed since.
        return {
            program: float((numpy.maximum(now - seconds(program), 0) * counts).sum())
            for program, _ in likely
            if self._may_work(program)
        }

    # These two take the sizes of one feed, or an array of sizes for each axis.

    def _covers(self, program: Program, sizes: Any) -> Any:
        covers = True
        for scale, room, size in zip(self._scales, program, sizes, strict=True):
            covers = covers & (scale.splits or size <= room)
        return covers

    def _seconds(self, program: Program, sizes: Any) -> Any:
        runs = math.prod(-(-size // room) for size, room in zip(sizes, program, strict=True))
        return runs * (_LAUNCH_SECONDS + (self._rate or 0) * math.prod(program))
