"""Gets a session's programs from the cache on disk, or else has MIGraphX compile them."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ortrocm import postponed_log
from ortrocm._native import MigraphxRequest
from ortrocm.compiling import misses
from ortrocm.compiling.cache_folder import CacheFolder, Damaged, Label, open_folder
from ortrocm.compiling.cache_key import Ingredients, Shapes, Uncacheable, Variant, format_shapes
from ortrocm.settings import CacheSettings

log = postponed_log.get_logger(__name__)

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


class _Unloadable(Exception):
    """An entry is as it was written, and MIGraphX fails to load it."""


def _nothing() -> None:
    pass


@dataclass
class Compiles:
    """What a session has spent on programs, through all its reloads."""

    count: int = 0
    running: int = 0  # those of them that have not ended
    seconds: float = 0
    loads: int = 0  # from the cache on disk
    load_seconds: float = 0
    not_stored: str | None = None  # why a program was left out of the cache, if any was


@dataclass(frozen=True)
class Job:
    """A program whose key is whole."""

    ingredients: Ingredients
    confirm: Callable[[], None]  # raises Uncacheable if the key has not stayed true

    @property
    def key(self) -> str:
        return self.ingredients.key

    @property
    def variant(self) -> Variant:
        return self.ingredients.variant


@dataclass
class Compiler:
    settings: CacheSettings
    model: str
    may_store: bool = True  # it may always load what others have stored
    compiles: Compiles = field(default_factory=Compiles)
    warns_of_many_shapes: bool = True
    publish: Callable[[int], object] | None = None  # is told the count as each compile begins
    _shapes: dict[str, set[Shapes]] = field(default_factory=lambda: defaultdict(set))  # by piece

    def obtain(self, request: MigraphxRequest, job: Job) -> bool:
        """Whether the request now has the very program that the key names."""
        with contextlib.ExitStack() as stack:
            folder, show_life, second_try = None, _nothing, False
            try:
                if self.settings.folder:
                    folder = stack.enter_context(open_folder(self.settings))
                    try:
                        if (loaded := self._load(request, job, folder)) is not None:
                            return loaded
                    except _Unloadable:
                        second_try = True
                        folder = folder if self._is_worth_storing_again(job, folder) else None
                if folder and self.may_store:
                    lock = stack.enter_context(folder.lock(job.key))
                    notice = self._notice("Another process is compiling", job.variant)
                    lock.take_or_wait(notice, request.sleep)
                    show_life = lock.show_life
                    with contextlib.suppress(_Unloadable):
                        if (loaded := self._load(request, job, folder)) is not None:
                            return loaded
            except OSError as error:
                folder = None
                self._folder_failed(error)
            if folder and (near := misses.explain(folder, job.ingredients)):
                log.info("The cache lacks %s. It has it for %s", self._describe(job.variant), near)
            if not self.compile(request, job.variant, show_life):
                return False
            try:
                job.confirm()
            except Uncacheable as reason:
                self.leave_out(str(reason))
                return False
            if folder and self.may_store:
                self._store(request, job, folder, show_life, second_try)
            elif folder:
                self.leave_out(_FROM_MEMORY)
            return True

    def compile(
        self,
        request: MigraphxRequest,
        variant: Variant | None,
        show_life: Callable[[], None] = _nothing,
    ) -> bool:
        """Whether the program is sound."""
        log.debug("Compiling %s", self._describe(variant))
        start = time.perf_counter()
        self.compiles.count += 1
        if self.publish:
            self.publish(self.compiles.count)
        self.compiles.running += 1
        try:
            request.start_compile()
            succeeded = _wait(request, show_life, self._notice("MIGraphX is compiling", variant))
        finally:
            self.compiles.running -= 1
        self.compiles.seconds += (seconds := time.perf_counter() - start)
        if succeeded:
            log.info("Compiled %s in %.1f s", self._describe(variant), seconds)
        if succeeded and variant:
            self._count_shapes(variant)
        return succeeded and not request.ran_short

    def leave_out(self, reason: str) -> None:
        self.compiles.not_stored = reason
        if self.settings.folder:
            also = _NOR_BY_THE_PROVIDER * self.settings.of_provider
            _warn_once(f"The programs of {self.model} are not cached, because {reason}.{also}")

    def _load(self, request: MigraphxRequest, job: Job, folder: CacheFolder) -> bool | None:
        """None if the program has to be compiled."""
        if self.settings.recompile:
            return None
        start = time.perf_counter()
        try:
            with folder.program(job.key) as path:
                if not path:
                    return None
                request.start_load(path)
                if not _wait(request):
                    if not request.ran_short:
                        raise _Unloadable
                    request.fail()  # the entry is good, and a compile would not fit either
                    return False
        except Damaged as reason:
            _warn_once(f"The cached program of {self._describe(job.variant)} is damaged: {reason}.")
            return None
        self.compiles.loads += 1
        self.compiles.load_seconds += time.perf_counter() - start
        log.debug("Loaded %s from %s", self._describe(job.variant), self.settings.folder)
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
            f"MIGraphX cannot load the program that it saved for {self._describe(job.variant)}. "
            "It is compiled and stored once more."
        )
        return True

    def _store(
        self,
        request: MigraphxRequest,
        job: Job,
        folder: CacheFolder,
        show_life: Callable[[], None],
        second_try: bool,
    ) -> None:
        def save(path: str) -> bool:
            request.start_save(path)
            return _wait(request, show_life)

        shapes = {name: list(shape) for name, shape in job.variant.shapes}
        label = Label(self.model, shapes, job.variant.target, job.ingredients.precision)
        try:
            folder.store(job.key, label, save, second_try=second_try)
            misses.note_stored(folder, job.ingredients)
        except OSError as error:
            self._folder_failed(error)

    def _folder_failed(self, error: OSError) -> None:
        problem = f"{self.settings.folder} cannot be used: {error.strerror}"
        self.compiles.not_stored = problem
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
                "new one. Pad the inputs to a few fixed sizes, and compile those ahead of time "
                "with `ortrocm compile`.",
                self.model,
                len(shapes),
                format_shapes(variant.shapes),
            )

    def _notice(self, event: str, variant: Variant | None) -> Callable[[], None]:
        """A function to call while waiting. It logs once, when the wait has become long."""
        due = time.monotonic() + LONG_COMPILE

        def notice() -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = float("inf")
                log.warning("%s %s. That can take minutes.", event, self._describe(variant))

        return notice

    def _describe(self, variant: Variant | None) -> str:
        shapes = variant and format_shapes(variant.shapes)
        return f"{self.model} for {shapes}" if shapes else self.model


def _wait(request: MigraphxRequest, *meanwhile: Callable[[], None]) -> bool:
    while (succeeded := request.wait(_TICK)) is None:
        for function in meanwhile:
            function()
    return succeeded


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        log.warning("%s", message)
