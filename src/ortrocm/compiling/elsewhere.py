"""Has a session's programs compiled by a child process, so that neither a long compile nor a crash
of the compiler holds this one up. Whatever the child cannot do is left to a compile in place.
"""

import contextlib
import functools
import shutil
import signal
import weakref
from collections.abc import Callable, Generator

from ortrocm import postponed_log
from ortrocm._native import CompileOutcome, MigraphxRequest
from ortrocm.compiling import child, dry_run
from ortrocm.compiling.cache_folder import CacheFolder
from ortrocm.compiling.cache_key import Uncacheable
from ortrocm.compiling.child import MemoryFile
from ortrocm.compiling.compiler import Compiler, Unloadable
from ortrocm.compiling.job import Job
from ortrocm.compiling.tasks import Task
from ortrocm.memory import host
from ortrocm.memory.account import SessionAccount

log = postponed_log.get_logger(__name__)

_MOST_UNCLAIMED = 8  # Such a program holds its weights in the host's memory.
_UNLOADABLE = "MIGraphX has failed to load what it saved"
_crashes: dict[str, str] = {}  # By key. These must never be compiled in place.


class Elsewhere:
    def __init__(self, compiler: Compiler, account: SessionAccount) -> None:
        self._compiler, self._account = compiler, account
        self.callers: tuple[str, ...] = ()  # The paths of the provider's libraries.
        self.tasks: dict[str, Task] = {}  # By key, until the provider has had their outcome.
        self._in_place: set[str] = set()  # The keys at which a child has given up.
        self._unstored: dict[str, MemoryFile] = {}  # By key: what the cache would not take.
        self._starts_no_more = False
        self.why_copied: str | None = None  # Why a program has kept weights that others have too.
        self._models: weakref.WeakValueDictionary[str, MemoryFile] = weakref.WeakValueDictionary()

    def obtain(self, request: MigraphxRequest, job: Job, could_share: Callable[[], bool]) -> bool:
        """Whether the request now has the very program that the key names. It may raise Left.

        `could_share` says whether other programs have the weights of one that was just compiled.
        """
        compiler = self._compiler
        if program := self._unstored.get(job.key):
            with contextlib.suppress(Unloadable):
                return compiler.load(request, program.path)
            self._unstored.pop(job.key, None)
        if job.key not in self.tasks and (loaded := compiler.load_cached(request, job)) is not None:
            return loaded
        if task := self.start(job, request.content):
            task.wait(request.sleep, lambda: compiler.patience.check(request))
            if (loaded := self._take(request, job, task)) is not None:
                return loaded
        if crash := _crashes.get(job.key):
            request.fail(crash)
            return False
        if not compiler.compile_and_store(request, job):
            return False
        try:
            return not could_share() or self._load_back(request, job)
        except Unloadable:
            self._starts_no_more, loads = True, compiler.compiles.loads
            has_program = compiler.compile_and_store(request, job)
            if compiler.compiles.loads == loads:  # One from the cache shares its weights.
                self.why_copied = _UNLOADABLE
            return has_program

    def start(self, job: Job, content: memoryview | None) -> Task | None:
        """The job's task, new or not. None if it is to be compiled in place, or lacks `content`."""
        if task := self.tasks.get(job.key):
            return task
        if job.key in self._in_place or job.second_try or self._starts_no_more:
            return None
        if job.key in self._unstored or dry_run.lacking.get() is not None:
            return None
        model = self._models.get(job.variant.piece)
        if not model and content is None:
            return None
        try:
            if not (obstacle := child.obstacle(job, self._account, self.callers)):
                model = self._models[job.variant.piece] = model or MemoryFile(content or b"")
                new = Task(functools.partial(self._work, job, model))
                return new.start_once(self.tasks, job.key)
        except OSError as error:
            obstacle = str(error)
        log.debug(
            "No other process compiles %s: %s", self._compiler.describe(job.variant), obstacle
        )
        return None

    def can_load(self, job: Job) -> bool:
        """Whether its program could be had again without a compile."""
        return job.key in self._unstored or self._compiler.is_cached(job)

    def drop_unstored(self) -> None:
        self._unstored = {}

    def close(self) -> None:
        self.drop_unstored()
        tasks, self.tasks, self._starts_no_more = self.tasks, {}, True
        for task in list(tasks.values()):
            task.cancel()

    def _load_back(self, request: MigraphxRequest, job: Job) -> bool:
        """Only a load can share weights, so one replaces a compile in place. False if refused."""
        if not (obstacle := self._obstacle_to_loading_back(request, job)):
            try:
                program = MemoryFile()
            except OSError as error:
                obstacle = f"no file could be made for it: {error.strerror}"
            else:
                if self._compiler.save(request, program.path):
                    return self._compiler.load(request, program.path)
        self.why_copied = obstacle or "MIGraphX could not save it"
        return True

    def _obstacle_to_loading_back(self, request: MigraphxRequest, job: Job) -> str | None:
        if self._starts_no_more or job.second_try:
            return _UNLOADABLE
        # Such a model is parsed ahead of its compile, and the provider then holds that program.
        if not (request.loading or self._compiler.patience.can_reload()):
            return "the model cannot be loaded again"
        return child.file_obstacle(job)

    def _take(self, request: MigraphxRequest, job: Job, task: Task) -> bool | None:
        """None if the task has neither a program nor a failure for it."""
        loaded = None
        if task.failure is not None:
            request.fail(task.failure)
            loaded = False
        elif program := task.program:
            try:
                if not (loaded := self._compiler.load(request, program.path)):
                    return False  # The task stays, for the try that follows the shortage.
            except Unloadable:
                self._starts_no_more = True
        elif not job.replaces_entry:
            loaded = self._compiler.load_cached(request, job)  # Another process may have stored it.
        self.tasks.pop(job.key, None)
        return loaded and task.is_sound

    def _work(self, job: Job, model: MemoryFile, task: Task) -> Generator[None, None, None]:
        compiler = self._compiler
        with contextlib.ExitStack() as stack:
            folder, lock = yield from compiler.lock_entry(job, stack)
            if folder and folder.has(job.key) and not job.replaces_entry:
                self.tasks.pop(job.key, None)  # Another process has stored it meanwhile.
                return
            compiler.explain_miss(job, folder)
            try:
                program = MemoryFile()
                outcome = yield from self._run_child(job, task, (model, program), lock.show_life)
                problem = self._judge(job, task, outcome)
            except OSError as error:
                problem = str(error)
            if problem:
                log.info("%s is left to this process: %s", compiler.describe(job.variant), problem)
                self._in_place.add(job.key)
                self.tasks.pop(job.key, None)
                if job.key not in _crashes:
                    lock.hand_on()
            elif task.failure is None:
                self._put_by(job, task, program, folder)
        for key in [key for key, each in list(self.tasks.items()) if each.done][:-_MOST_UNCLAIMED]:
            self.tasks.pop(key, None)

    def _run_child(
        self,
        job: Job,
        task: Task,
        files: tuple[MemoryFile, MemoryFile],
        show_life: Callable[[], None],
    ) -> Generator[None, None, CompileOutcome]:
        compiler = self._compiler
        notice = compiler.notice("Another compile must end before that of", job.variant)
        for process in child.start(job, self._account, self.callers, files):
            if process:
                break
            notice()
            show_life()
            yield
        assert process
        task.process = process
        with compiler.counting(job.variant) as compiling:
            try:
                while not (outcome := process.outcome):
                    compiling.notice()
                    show_life()
                    yield
            finally:
                process.stop()
            compiling.succeeded = outcome.kind == CompileOutcome.Kind.COMPILED
            # MIGraphX allocates at the end of a compile, so a child that was refused has made one.
            if needed := child.least_need(outcome):
                compiler.note_need(job, needed)
            compiling.counts = bool(needed) or outcome.kind != CompileOutcome.Kind.UNABLE
        return outcome

    def _judge(self, job: Job, task: Task, outcome: CompileOutcome) -> str | None:
        """Why the job is left to this process, if it is."""
        reason = outcome.reason.decode(errors="replace").strip()
        if outcome.kind == CompileOutcome.Kind.UNABLE:
            return f"the compiling process gave up: {reason}"
        if outcome.kind == CompileOutcome.Kind.CRASHED:
            how = f"of {signal.Signals(outcome.signal).name}" if outcome.signal else "by exit()"
            task.failure = _crashes[job.key] = f"the compiler crashed: its process died {how}"
        elif outcome.kind == CompileOutcome.Kind.FAILED:
            task.failure = reason
        return None

    def _put_by(
        self, job: Job, task: Task, program: MemoryFile, folder: CacheFolder | None
    ) -> None:
        task.program = program
        try:
            job.confirm()
        except Uncacheable as reason:
            # As on stock, it serves a call that is waiting in the provider. No other may find it.
            self._compiler.leave_out(str(reason))
            task.is_sound = False
            self.tasks.pop(job.key, None)
            return
        is_stored = self._compiler.store(job, folder, functools.partial(_copy, program))
        settings = self._compiler.settings
        if not is_stored and settings.folder and not settings.recompile:
            has_room = len(self._unstored) < _MOST_UNCLAIMED and host.spare_bytes() > job.piece.size
            self._unstored.update({job.key: program} if has_room else {})
        if is_stored and not task.waiters:
            self.tasks.pop(job.key, None)


def _copy(program: MemoryFile, path: str) -> bool:
    shutil.copyfile(program.path, path)
    return True
