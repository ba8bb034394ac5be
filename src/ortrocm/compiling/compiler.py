"""Loads a session's programs from the cache on disk, compiles them in place, and stores them."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ortrocm import postponed_log
from ortrocm._native import MigraphxRequest
from ortrocm.compiling import dry_run, misses, waiting
from ortrocm.compiling.cache_folder import CacheFolder, Damaged, Label, open_folder
from ortrocm.compiling.cache_key import Shapes, Uncacheable, Variant, format_shapes
from ortrocm.compiling.cache_lock import CompileLock
from ortrocm.compiling.job import Job
from ortrocm.compiling.stats import Compiles
from ortrocm.settings import CacheSettings

log = postponed_log.get_logger(__name__)
T = TypeVar("T")

LONG_COMPILE = 5.0  # seconds
MANY_SHAPES = 10
_TICK = 0.25
_FROM_MEMORY = (
    "its weights were given in memory, and reach the disk only in a folder that ORTROCM_CACHE_DIR "
    "names"
)
_NOR_BY_THE_PROVIDER = (
    " The provider's own cache, which you have set, stays off too: it can return the programs of "
    "another model."
)
_warned: set[str] = set()


class Unloadable(Exception):
    """A file is as it was written, and MIGraphX fails to load it."""


@dataclass
class Compiling:
    """A compile that is under way."""

    notice: Callable[[], None]
    succeeded: bool = False
    counts: bool = True  # It does not if a child gives up, and the compile is made again in place.


def _nothing() -> None:
    pass


@dataclass
class Compiler:
    settings: CacheSettings
    model: str
    may_store: bool = True  # it may always load what others have stored
    compiles: Compiles = field(default_factory=Compiles)
    patience: waiting.Patience = field(default_factory=waiting.Patience)
    warns_of_many_shapes: bool = True
    expects_few_shapes: bool = False  # since feeds are padded, so each program will be wanted again
    _shapes: dict[str, set[Shapes]] = field(default_factory=lambda: defaultdict(set))  # by piece
    _needs: dict[str, int] = field(default_factory=dict)  # By key, where a compile was refused.
    _paid_for: int = 0  # Compiles that were counted for a child that then gave up.

    def is_cached(self, job: Job) -> bool:
        if not self.settings.folder or self.settings.recompile:
            return False
        with contextlib.suppress(OSError), open_folder(self.settings, create=False) as folder:
            return folder.has(job.key)
        return False

    def has_lost_entries(self) -> bool:
        """Whether any of this session's programs has since left the cache."""
        with open_folder(self.settings, create=False) as folder:
            return not all(map(folder.has, self.compiles.keys))

    def load_cached(self, request: MigraphxRequest, job: Job) -> bool | None:
        """Whether it is loaded, or there was no memory for it. None if it has to be compiled."""
        job.replaces_entry = self.settings.recompile
        if self.settings.recompile or not (self.settings.folder and job.uses_cache):
            return None
        try:
            with open_folder(self.settings) as folder:
                try:
                    return self._load_entry(request, job, folder)
                except Damaged as reason:
                    job.replaces_entry, named = True, self.describe(job.variant)
                    _warn_once(f"The cached program of {named} is damaged: {reason}.")
                except Unloadable:
                    job.uses_cache = self._is_worth_storing_again(job, folder)
                    job.second_try = True
        except OSError as error:
            self._folder_failed(job, error)
        return None

    def load(self, request: MigraphxRequest, path: str) -> bool:
        """False if there was no memory for the program."""
        request.start_load(path)
        if _wait(request):
            return True
        if not request.ran_short:
            raise Unloadable
        request.fail()  # the file is good, and a compile would not fit either
        return False

    def save(
        self, request: MigraphxRequest, path: str, show_life: Callable[[], None] = _nothing
    ) -> bool:
        request.start_save(path)
        return _wait(request, show_life)

    def compile_and_store(self, request: MigraphxRequest, job: Job) -> bool:
        """Whether the request now has the very program that the key names."""
        with contextlib.ExitStack() as stack:
            folder, lock = self._finish(request, self.lock_entry(job, stack))
            is_hopeless = job.second_try or job.replaces_entry
            if not is_hopeless and (loaded := self.load_cached(request, job)) is not None:
                return loaded
            self.explain_miss(job, folder)
            if not self._may_fit(request, job):
                return False
            if not self.compile(request, job.variant, lock.show_life):
                self.note_need(job, request.program_needs)
                return False
            try:
                job.confirm()
            except Uncacheable as reason:
                self.leave_out(str(reason))
                return False
            self.store(job, folder, lambda path: self.save(request, path, lock.show_life))
            return True

    def compile(
        self,
        request: MigraphxRequest,
        variant: Variant | None,
        show_life: Callable[[], None] = _nothing,
    ) -> bool:
        """Compiles in place. Returns whether the program is sound."""

        if (lacking := dry_run.lacking.get()) is not None:
            lacking.append(self.describe(variant))
            request.fail("it is not in the cache")
            return False

        def take_turn() -> Generator[None, None, None]:
            notice = self.notice("Another compile must end before that of", variant)
            while not request.start_compile():
                notice()
                show_life()
                yield

        self._finish(request, take_turn())
        with self.counting(variant) as compiling:
            compiling.succeeded = _wait(request, show_life, compiling.notice)
        return compiling.succeeded and not request.ran_short

    def lock_entry(
        self, job: Job, stack: contextlib.ExitStack
    ) -> Generator[None, None, tuple[CacheFolder | None, CompileLock]]:
        """Yields for as long as another process compiles it. `stack` then holds both results."""
        try:
            if self.settings.folder and job.uses_cache:
                folder = stack.enter_context(open_folder(self.settings))
                lock = stack.enter_context(folder.lock(job.key))
                notice = self.notice("Another process is compiling", job.variant)
                for _ in lock.waiting() if self.may_store else ():
                    notice()
                    yield
                return folder, lock
        except OSError as error:
            self._folder_failed(job, error)
        return None, CompileLock.never_taken()

    @contextlib.contextmanager
    def counting(self, variant: Variant | None) -> Iterator[Compiling]:
        compiles, start = self.compiles, time.perf_counter()
        compiles.count += not self._paid_for
        compiles.running, self._paid_for = compiles.running + 1, max(self._paid_for - 1, 0)
        compiling = Compiling(self.notice("MIGraphX is compiling", variant))
        try:
            compiles.publish()
            log.debug("Compiling %s", self.describe(variant))
            yield compiling
        finally:
            compiles.running -= 1
            compiles.seconds += (seconds := time.perf_counter() - start)
            self._paid_for += not compiling.counts
            compiles.publish()
        if compiling.succeeded:
            log.info("Compiled %s in %.1f s", self.describe(variant), seconds)
        if compiling.succeeded and variant:
            self._count_shapes(variant)

    def store(self, job: Job, folder: CacheFolder | None, save: Callable[[str], bool]) -> bool:
        """Whether it is stored. `save` writes the program to a path, and says whether it could."""
        if not (folder and job.uses_cache):
            return False
        if not self.may_store:
            self.leave_out(_FROM_MEMORY)
            return False
        shapes = {name: list(shape) for name, shape in job.variant.shapes}
        label = Label(self.model, shapes, job.variant.target, job.ingredients.precision)
        try:
            folder.store(job.key, label, save, second_try=job.second_try)
            misses.note_stored(folder, job.ingredients)
        except OSError as error:
            self._folder_failed(job, error)
        return job.uses_cache and not self.settings.recompile

    def note_need(self, job: Job, size: int) -> None:
        """The job is not compiled in place until so many bytes can be had."""
        self._needs[job.key] = size

    def explain_miss(self, job: Job, folder: CacheFolder | None) -> None:
        if folder and (near := misses.explain(folder, job.ingredients)):
            log.info("The cache lacks %s. It has it for %s", self.describe(job.variant), near)

    def leave_out(self, reason: str) -> None:
        self.compiles.not_stored = reason
        if self.settings.folder:
            also = _NOR_BY_THE_PROVIDER * self.settings.of_provider
            _warn_once(f"The programs of {self.model} are not cached, because {reason}.{also}")

    def notice(self, event: str, variant: Variant | None) -> Callable[[], None]:
        """A function to call while waiting. It logs once, when the wait has become long."""
        due = time.monotonic() + LONG_COMPILE

        def notice() -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = float("inf")
                log.warning("%s %s. That can take minutes.", event, self.describe(variant))

        return notice

    def describe(self, variant: Variant | None) -> str:
        shapes = variant and format_shapes(variant.shapes)
        return f"{self.model} for {shapes}" if shapes else self.model

    def _may_fit(self, request: MigraphxRequest, job: Job) -> bool:
        """MIGraphX allocates at the end of a compile, so a known need is tried beforehand."""
        if needed := self._needs.get(job.key):
            request.start_trial_allocation(needed)
            if not _wait(request) and request.ran_short:
                request.fail()
                return False
        return True

    def _finish(self, request: MigraphxRequest, steps: Generator[None, None, T]) -> T:
        """Sleeps whenever the generator yields, and returns its result. It may raise Left."""
        pauses = waiting.pauses()
        while True:
            try:
                next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            self.patience.check(request)
            request.sleep(next(pauses))

    def _load_entry(self, request: MigraphxRequest, job: Job, folder: CacheFolder) -> bool | None:
        start = time.perf_counter()
        with folder.program(job.key) as path:
            if not path:
                return None
            if not self.load(request, path):
                return False
        self.compiles.loads += 1
        self.compiles.load_seconds += time.perf_counter() - start
        self.compiles.publish()
        log.debug("Loaded %s from %s", self.describe(job.variant), self.settings.folder)
        return True

    def _is_worth_storing_again(self, job: Job, folder: CacheFolder) -> bool:
        """One file may have been saved badly, as on a full disk. Two show a fault in MIGraphX."""
        if folder.is_second_try(job.key):
            self.leave_out(
                "MIGraphX cannot load what it has saved, though the file is as it was written; its "
                "reason is on stderr. Each start compiles, and stores nothing"
            )
            return False
        _warn_once(
            f"MIGraphX cannot load the program that it saved for {self.describe(job.variant)}. "
            "It is compiled and stored once more."
        )
        return True

    def _folder_failed(self, job: Job, error: OSError) -> None:
        problem = f"{self.settings.folder} cannot be used: {error.strerror}"
        self.compiles.not_stored, job.uses_cache = problem, False
        _warn_once(
            f"The compile cache {problem}. What it lacks is compiled at every start. "
            'ORTROCM_CACHE_DIR names another folder, or "off".'
        )

    def _count_shapes(self, variant: Variant) -> None:
        if not self.warns_of_many_shapes:
            return
        shapes = self._shapes[variant.piece]
        shapes.add(variant.shapes)
        if len(shapes) >= MANY_SHAPES:
            self.warns_of_many_shapes = False
            log.warning(
                "MIGraphX has compiled %s for %d different shapes, lately %s, and will for each "
                "new one. `print(session.plan)` says why they are not padded. Give the inputs a "
                "few fixed sizes, and compile those ahead of time with `ortrocm compile`.",
                self.model,
                len(shapes),
                format_shapes(variant.shapes),
            )


def _wait(request: MigraphxRequest, *meanwhile: Callable[[], None]) -> bool:
    while (succeeded := request.wait(_TICK)) is None:
        for function in meanwhile:
            function()
    return succeeded


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        log.warning("%s", message)
