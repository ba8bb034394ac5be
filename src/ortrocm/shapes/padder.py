"""The first step of a run on MIGraphX: which program serves this feed?"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy import ndarray

from ortrocm.shapes import chunks
from ortrocm.shapes.choice import Choice, Prices, Program, Scale, ladder_program
from ortrocm.shapes.chunks import Chunk, Feed, PaddingFailed, PaddingLeaked, Shapes, Sizes
from ortrocm.shapes.proof import Axis, Proof

log = logging.getLogger(__name__)

_MOST_GROUPS = 1024


class Runner(Protocol):
    """The steps behind the padder."""

    def is_loaded(self, shapes: Shapes) -> bool: ...

    def prices(self) -> Prices: ...

    def run_exact(self, output_names: Any, feed: Feed, run_options: Any) -> Any: ...

    def run_chunk(self, chunk: Chunk, run_options: Any) -> list[Any]:
        """Runs `chunk.padded()`, and returns `chunk.cut()` of that. May raise PaddingFailed."""

    def count_padded_run(self) -> None: ...


class _Group(NamedTuple):
    """Feeds that may share programs, since they agree on every axis that they cannot pad."""

    axes: tuple[str, ...]
    fixed: tuple[tuple[str, int], ...]

    def program(self, sizes: Sizes) -> Program:
        return tuple(sizes[axis] for axis in self.axes)

    def sizes(self, program: Program) -> Sizes:
        return dict([*self.fixed, *zip(self.axes, program, strict=True)])


class Padder:
    def __init__(self, prove: Callable[[], Proof]) -> None:
        """`prove` is called at most once, when a second shape comes."""
        self._prove = prove
        self.proof: Proof | None = None
        self._first: Shapes | None = None
        self._choices: dict[_Group, Choice] = {}  # The least recently used comes first.
        self._lock = threading.RLock()  # It is never held over a run.

    def wants(self, feed: Feed) -> bool:
        """If not, the feed may go straight to the next step. This is all that a steady run pays."""
        if self.proof:
            return bool(self.proof.axes)
        if (first := self._first) is None:
            return True
        for name, value in feed.items():
            if type(value) is ndarray and value.shape != first.get(name):
                return True
        return False

    def run(self, runner: Runner, output_names: Any, feed: Feed, run_options: Any) -> Any:
        if not (self.wants(feed) and (shapes := _shapes_of(feed))):
            return runner.run_exact(output_names, feed, run_options)
        if not self.proof and self._first is None:
            return self._run_first(runner, output_names, feed, run_options, shapes)
        proof = self._proved()
        sizes, names = chunks.open_sizes(proof, shapes), _known_names(proof, output_names)
        if not (sizes and names and chunks.has_declared_types(proof, feed)):
            return runner.run_exact(output_names, feed, run_options)  # The error must be stock's.
        group = _group(proof, sizes, lambda axis: chunks.holds(proof, axis, feed))
        if not group.axes:
            return runner.run_exact(output_names, feed, run_options)
        return self._run_in(group, runner, names, feed, run_options, sizes)

    def note_compiled(self, shapes: Shapes) -> None:
        """Lets feeds be padded to a program that was made for exactly these shapes."""
        if not self.proof and self._first in (None, shapes):
            self._first = shapes
            return
        proof = self._proved()
        if (sizes := chunks.open_sizes(proof, shapes)) and (group := _group(proof, sizes)).axes:
            with self._lock:
                self._choice(group).note_compiled(group.program(sizes))

    def covers_for(self, all_shapes: Iterable[Shapes]) -> list[Shapes]:
        """The programs from the ladder that a session may want for such feeds, in any order."""
        proof, peaks = self._proved(), dict[_Group, set[Program]]()
        for sizes in filter(None, (chunks.open_sizes(proof, shapes) for shapes in all_shapes)):
            group = _group(proof, sizes)
            new, known = group.program(sizes), peaks.setdefault(group, set())
            known.update([new, *(tuple(map(max, new, other)) for other in known)])
        covers: list[Shapes] = []
        for group, known in peaks.items():
            scales = _scales(proof, group)
            if not all(scale.splits for scale in scales):  # Otherwise any program covers any feed.
                programs = sorted({ladder_program(scales, peak) for peak in known})
                covers += [chunks.input_shapes(proof, group.sizes(each)) for each in programs]
        return covers

    def _run_first(
        self, runner: Runner, output_names: Any, feed: Feed, run_options: Any, shapes: Shapes
    ) -> Any:
        self._first = shapes
        try:
            return runner.run_exact(output_names, feed, run_options)
        except BaseException:
            self._first = None
            raise

    def _proved(self) -> Proof:
        if not self.proof:
            with self._lock:
                if not self.proof:
                    self.proof = self._prove()
                    if first := self._first:
                        self.note_compiled(first)
        return self.proof

    def _choice(self, group: _Group) -> Choice:
        choice = self._choices.pop(group, None) or Choice(_scales(self._proved(), group))
        self._choices[group] = choice
        if len(self._choices) > _MOST_GROUPS:
            del self._choices[next(iter(self._choices))]
        return choice

    def _run_in(
        self,
        group: _Group,
        runner: Runner,
        names: Sequence[str],
        feed: Feed,
        run_options: Any,
        sizes: Sizes,
    ) -> Any:
        proof, exact = self._proved(), group.program(sizes)

        def is_loaded(program: Program) -> bool:
            return runner.is_loaded(chunks.input_shapes(proof, group.sizes(program)))

        with self._lock:
            choice = self._choice(group)
            program = choice.choose(exact, is_loaded, runner.prices())
        try:
            outputs, seconds = self._run_on(runner, names, feed, run_options, sizes, group, program)
        except PaddingFailed as error:
            log.debug("Running %s exactly, since padded to %s, %s", exact, program, error)
            spares_program = isinstance(error, PaddingLeaked)
        except BaseException:
            with self._lock:
                choice.forget_unless_compiled(program)
            raise
        else:
            with self._lock:
                choice.note_compiled(program)
                if is_loaded(program):  # Otherwise the CPU may have answered.
                    choice.note_run(program, seconds)
            if program != exact:
                runner.count_padded_run()
            return outputs
        try:
            outputs = runner.run_exact(names, feed, run_options)
        finally:
            with self._lock:
                choice.forget_unless_compiled(program)
        with self._lock:  # Only now is it clear that the feed itself was sound.
            (choice.note_compiled if spares_program else choice.note_failed)(program)
            choice.note_compiled(exact)
        return outputs

    def _run_on(
        self,
        runner: Runner,
        names: Sequence[str],
        feed: Feed,
        run_options: Any,
        sizes: Sizes,
        group: _Group,
        program: Program,
    ) -> tuple[Any, float]:
        """The outputs, and the seconds of one run of the program."""
        proof, padded, start = self._proved(), group.sizes(program), time.perf_counter()
        if padded == sizes:
            return runner.run_exact(names, feed, run_options), time.perf_counter() - start
        # Each chunk takes the caller's options, so `terminate` ends the run between any two.
        all_chunks = chunks.chunks(proof, feed, sizes, padded, names)
        parts = [runner.run_chunk(chunk, run_options) for chunk in all_chunks]
        seconds = (time.perf_counter() - start) / len(parts)
        return chunks.joined(proof, sizes, padded, names, parts), seconds


def _shapes_of(feed: Feed) -> Shapes | None:
    """Only plain arrays are padded. Lists and OrtValues go to ONNX Runtime as they are."""
    if not isinstance(feed, dict):
        return None
    shapes = {}
    for name, value in feed.items():
        if type(value) is not ndarray:
            return None
        shapes[name] = value.shape
    return shapes


def _known_names(proof: Proof, output_names: Any) -> list[str] | None:
    known = next((axis.outputs for axis in proof.axes.values()), {})
    if output_names is None:
        return list(known)
    if not isinstance(output_names, list | tuple):
        return None
    is_known = all(isinstance(name, str) and name in known for name in output_names)
    return list(output_names or known) if is_known else None


def _group(proof: Proof, sizes: Sizes, holds: Callable[[Axis], bool] = bool) -> _Group:
    axes = tuple(n for n, axis in proof.axes.items() if sizes[n] <= axis.limit and holds(axis))
    return _Group(axes, tuple(pair for pair in sizes.items() if pair[0] not in axes))


def _scales(proof: Proof, group: _Group) -> list[Scale]:
    leading = set(itertools.chain(*(one.sizes[:1] for one in proof.inputs.values())))
    split = next((name for name in group.axes if proof.axes[name].splits), None)
    return [Scale(proof.axes[name].limit, name in leading, name == split) for name in group.axes]
