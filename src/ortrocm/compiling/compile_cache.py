"""A compile cache underneath a provider, at MIGraphX's C API. It starts at `for_session`.

The providers' own cache goes by a model's file name, and so returns other models' answers. This
one sees what MIGraphX is given. csrc/hooks/migraphx_hooks.h is the other half: it asks `_advise`
whenever a program is parsed or compiled, which a run with unchanged shapes never does.
"""

import functools
import itertools
import re
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ortrocm import _native, postponed_log, settings
from ortrocm._native import MigraphxRequest
from ortrocm.compiling import cache_key, weight_sharing
from ortrocm.compiling.cache_key import FileState, Piece, Pieces, Uncacheable, Variant
from ortrocm.compiling.compiler import Compiler
from ortrocm.compiling.elsewhere import Elsewhere
from ortrocm.compiling.forecast import Forecast
from ortrocm.compiling.job import Job
from ortrocm.compiling.passes import Passes
from ortrocm.compiling.thrashing import Thrashing
from ortrocm.compiling.waiting import Left
from ortrocm.hardware import hip, libraries
from ortrocm.memory import host
from ortrocm.memory.account import SessionAccount
from ortrocm.model.outline import Outline
from ortrocm.sizes import MIB

log = postponed_log.get_logger(__name__)

# For each piece. Each holds its scratch and library handles, and the weights on the host.
MOST_KEPT = 16
# Of a GPU's free memory, for all kept programs of sessions that have no limit.
KEPT_SHARE = 0.1
# The driver hands out whole pages, so sharing less than one would free nothing.
_WORTH_SHARING = 2 * MIB
# Functions that need no hook: they neither take a program nor change how one is made.
_HARMLESS = re.compile(
    r"migraphx_(arguments?_|shapes?_|program_parameter(s|_shapes)_|program_create$|file_options_"
    r"|quantize_(int8|fp8)_options_|get_onnx_operator)"
)

_hooking = threading.RLock()
_unknown_calls: dict[str, list[str]] = {}  # of each hooked library
_programs: "weakref.WeakValueDictionary[int, Programs]" = weakref.WeakValueDictionary()


class Source(Protocol):
    """What a session knows of its model."""

    outline: Outline

    @property
    def label(self) -> str: ...

    @property
    def size(self) -> int: ...

    def reads_ep_context(self) -> bool: ...

    def writes_ep_context(self) -> bool: ...

    def has_weights_from_memory(self) -> bool: ...


class SessionCache:
    def __init__(
        self,
        stems: tuple[str, ...],
        options: Mapping[str, str],
        source: Source,
        account: SessionAccount,
    ) -> None:
        self._stems, self.source, self._account = stems, source, account
        wanted = settings.cache_settings(options)
        # A program holds its weights, so those from memory go only to a folder that the user named.
        may_store = wanted.named or not source.has_weights_from_memory()
        self.compiler = Compiler(wanted, source.label, may_store)
        self.elsewhere = Elsewhere(self.compiler, account)
        self.forecast = Forecast(options)
        self.thrashing = Thrashing(source.label, account, MOST_KEPT)
        self.uploads = weight_sharing.KnownUploads(wanted, may_store=may_store)
        given = [f"{name}={value}" for name, value in options.items()]
        self.why_not_shared = (
            weight_sharing.obstacle(source.outline, given)
            if account.guarded
            else "the guard is off"
        )
        self.inputs: set[str] = set()  # Of the pieces that MIGraphX has been given so far.
        self.warmed: set[Variant] = set()
        self.warns_of_lost_warmth = True
        self.postpones = False  # Whether a load that has left its wait is to succeed all the same.

    def note_on_weights(self) -> str:
        """The line for the plan."""
        if self.why_not_shared:
            return f"weights: a copy for each program, because {self.why_not_shared}"
        if (cap := self._account.lowest_cap()) and cap < 2 * self.source.size:
            return (
                "weights: shared among its programs, but a compile may unload the others, because "
                "the limit has no room for a second copy"
            )
        return "weights: shared among its programs"

    def serve(self, memory: _native.ModelMemory) -> "Programs":
        """Call it before the model is loaded, and keep the result for as long as the model."""
        paths = tuple(path for stem in self._stems for path in libraries.loaded(stem))
        with _hooking:
            for path in set(paths) - _unknown_calls.keys():
                missed = _native.install_migraphx_hooks(path, hip.library(), _advise)
                _unknown_calls[path] = [name for name in missed if not _HARMLESS.match(name)]
                for library in libraries.loaded("libmigraphx_c"):
                    _native.note_migraphx_reasons(library)
        self.elsewhere.callers = paths
        programs = Programs(self, paths, memory, may_keep=self._account.guarded)
        _programs[id(memory)] = programs
        return programs


def for_session(
    stems: tuple[str, ...], options: Mapping[str, str], source: Source, account: SessionAccount
) -> SessionCache | None:
    """`stems` begin the names of the libraries that call MIGraphX. `options` are the provider's."""
    if not settings.cache_settings(options).folder and not settings.guard_enabled():
        return None  # the way to have nothing hooked at all
    return SessionCache(stems, options, source, account)


@dataclass(frozen=True)
class _Parsed:
    piece: Piece
    variant: Variant
    folder: str
    shaped: frozenset[str]
    file_states: list[FileState]


class Programs:
    """Those of one loaded model. Without the guard none is kept, since it could not give way."""

    def __init__(
        self,
        session: SessionCache,
        paths: tuple[str, ...],
        memory: _native.ModelMemory,
        *,
        may_keep: bool,
    ) -> None:
        self._session, self._paths = session, paths
        self._compiler, self._source = session.compiler, session.source
        self.patience = self._compiler.patience
        self._memory = memory  # so that its id stays its own
        self._may_keep = may_keep and not self._compiler.settings.recompile
        self._pieces, self._tickets = Pieces(), itertools.count(1)
        self._parsed: dict[int, _Parsed] = {}  # by ticket, until they are compiled
        self._irreplaceable: set[Variant] = set()  # Only a compile would bring these back.
        self._weights = _native.SharedWeights()
        self._seen: set[Variant] = set()
        self._kept: dict[Variant, _native.KeptProgram] = {}  # the least recently used first
        self._keys: dict[Variant, str] = {}
        self._current: dict[str | None, Variant | None] = {}  # by piece; None for an unknown one
        self._latest: dict[str, tuple[Variant, _native.KeptProgram]] = {}  # by piece, kept or not
        # The provider's own buffer for the piece that it parsed last. Read it only under a lease.
        self.content: memoryview | None = None

    def passes(self) -> Passes:
        """Those of the programs that the provider has now."""
        keys = [
            self._keys.get(variant, "") if variant else "" for variant in self._current.values()
        ]
        return Passes(self._compiler.settings, tuple(sorted(keys))) if all(keys) else Passes()

    def loaded(self) -> set[Variant]:
        """Those that are on the GPU now, of the programs that have a key."""
        known = *self._kept.copy().items(), *self._latest.copy().values()
        return {variant for variant, program in known if program.loaded}

    def keep_warm(self) -> None:
        """Keeps the programs that the provider has now. Call it within a run's turn."""
        for variant, program in self._latest.values():
            self._session.warmed.add(variant)
            self._keep(variant, program)
        lost = (self._session.warmed & self._kept.keys()) - self.loaded()
        if lost and self._session.warns_of_lost_warmth:
            self._session.warns_of_lost_warmth = False
            log.warning(
                "Warmed programs of %s have given way for lack of GPU memory. A compile needs room "
                "for its own copy of the weights, so those that are cached may fit together if you "
                "call warm() again. Otherwise raise the limit.",
                self._source.label,
            )

    def parse(self, request: MigraphxRequest) -> None:
        forecast = self._session.forecast
        try:
            if unknown := [name for path in self._paths for name in _unknown_calls[path]]:
                raise Uncacheable(f"the provider calls {unknown[0]}, which ortrocm cannot follow")
            cache_key.note_variables()
            piece = self._pieces.find(request)
            variant, ticket = Variant.of(piece, request), next(self._tickets)
            self._current[variant.piece] = variant
            forecast.note_piece(piece)
            self._session.inputs.update(piece.inputs)
            self.content = None if request.loading else request.content
            if (kept := self._kept.pop(variant, None)) and request.reuse(kept):
                self._kept[variant], self._latest[piece.digest] = kept, (variant, kept)
                self._limit_kept(piece)
            else:
                shaped = frozenset(name.decode(errors="surrogateescape") for name in request.shapes)
                parsed = _Parsed(piece, variant, request.folder, shaped, piece.file_states())
                self._parsed[ticket] = parsed
            # After a failure at the compile, only a reload gives the provider a program again.
            at_once = ticket in self._parsed and not (request.loading or self.patience.can_reload())
            request.follow(ticket, forecast.knows_the_steps, at_once)
        except Uncacheable as reason:
            self._current[None] = None
            self._leave_out(reason)

    def compile(self, request: MigraphxRequest) -> None:
        try:
            self._compile(request)
        except Left:
            request.abandon(succeeding=request.loading and self._session.postpones)
        # Another thread may have its turn before the owner has heard of the failure.
        if request.failed and not request.ran_short and self.patience.can_reload():
            request.make_model_stale()

    def _compile(self, request: MigraphxRequest) -> None:
        if not (parsed := self._parsed.pop(request.ticket, None)):
            self._compiler.compile(request, None)
            return
        variant, piece = parsed.variant, parsed.piece
        self._keys.pop(variant, None)
        self._latest.pop(piece.digest, None)
        try:
            ingredients = variant.ingredients(request, self._paths, self._compiler.settings)
        except Uncacheable as reason:
            self._leave_out(reason)
            self._compiler.compile(request, variant)
            return
        job = Job(ingredients, piece, parsed.folder, parsed.shaped, parsed.file_states)
        self._session.forecast.note_job(job)

        # A program is worth its memory once its shape has come back.
        keep = variant in self._seen or variant in self._session.warmed
        keep |= self._compiler.expects_few_shapes
        if keep:
            self._make_way_for(variant)
        self._limit_kept(piece)
        expected = self._share_weights(request, job)
        if self._session.elsewhere.obtain(request, job, lambda: self._could_share(request, job)):
            if request.uploads != expected:
                self._session.uploads.put(job.key, request.uploads)
            if variant in self._seen and self._may_keep:
                loaded = {variant, *self.loaded()}
                self._session.thrashing.note_return(variant, request.program_holds, loaded)
            if not self._session.elsewhere.can_load(job):
                # If this one went, its shape's return would cost a compile and not a load.
                self._irreplaceable.add(variant)
                self._make_way_for(variant)
                keep = True
            self._compiler.compiles.keys.add(job.key)
            self._seen.add(variant)
            self._keys[variant] = job.key
            self._latest[piece.digest] = variant, (program := request.keep(piece.size))
            if keep:
                self._keep(variant, program)

    def _share_weights(self, request: MigraphxRequest, job: Job) -> weight_sharing.Uploads:
        """Returns what the program is expected to upload."""
        # The provider may have fused the model's operators into others.
        if self._session.why_not_shared or weight_sharing.obstacle(
            job.piece.outline, request.steps
        ):
            return []
        _hook_uploads(_native.loader_generation())
        request.share(self._weights, expected := self._session.uploads.get(job.key))
        return expected

    def _could_share(self, request: MigraphxRequest, job: Job) -> bool:
        """The request lists no uploads if it may not share."""
        weights = sum(size for size, content in request.uploads if content)
        others = (variant.piece for variant in self.loaded())
        return weights >= _WORTH_SHARING and job.variant.piece in others

    def _make_way_for(self, variant: Variant) -> None:
        warmed = self._session.warmed
        others = [v for v in self._kept if v.piece == variant.piece and v not in warmed]
        for other in others[: 1 - MOST_KEPT]:
            del self._kept[other]

    def _keep(self, variant: Variant, program: _native.KeptProgram) -> None:
        if self._may_keep:
            program.hold(variant in self._session.warmed, variant in self._irreplaceable)
            self._kept[variant] = program

    def _leave_out(self, reason: Uncacheable) -> None:
        self._session.forecast.give_up()
        self._compiler.leave_out(str(reason))

    def _limit_kept(self, piece: Piece) -> None:
        """Each program has its weights on the host too, and the one to come needs room there."""
        self._memory.limit_kept_programs(KEPT_SHARE, max(host.spare_bytes() - piece.size, 0))

    def load(self, request: MigraphxRequest) -> None:
        """The provider wants a file of its own. Only one that the model names can be trusted."""
        its_cache = self._compiler.settings.of_provider or self._source.writes_ep_context()
        if not its_cache or self._source.reads_ep_context():
            request.allow()

    def save(self, request: MigraphxRequest) -> None:
        if not self._compiler.settings.of_provider or self._source.writes_ep_context():
            request.allow()


@functools.lru_cache(maxsize=1)
def _hook_uploads(loader_generation: int) -> None:
    for library in libraries.loaded("libmigraphx_gpu"):
        _native.hook_uploads(library)


def _advise(request: MigraphxRequest) -> None:
    """Called from within the provider, with signal handlers and finalizers held back."""
    if programs := _programs.get(id(request.model)):
        getattr(programs, request.kind.name.lower())(request)
    else:
        request.allow()
