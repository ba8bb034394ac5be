"""Names a compiled program by all that it is made from. Where that is not known, it has no name."""

import functools
import hashlib
import json
import os
import stat
from dataclasses import dataclass

from ortrocm import _native
from ortrocm.compiling.cache_folder import digest_of_file
from ortrocm.compiling.library_digests import digest_of_library
from ortrocm.hardware import hip, libraries
from ortrocm.lazy import cached_property
from ortrocm.model.outline import Outline, graph_fields, read_outline
from ortrocm.settings import CacheSettings

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
FileState = tuple[int, ...]

# What a program calls at run time, by numbers that hold for one release. They take gigabytes, so
# they are told by their sizes and their files' names, in which ROCm puts its version.
_ROCM_LIBRARIES = ("libamdhip64", "libhiprtc", "libMIOpen", "librocblas", "libhipblas")
_VARIABLES = ("MIGRAPHX_", "HIPRTC_")
# Calibrated on the inputs of the run that compiles.
_CALIBRATED = ("quantize_int8", "quantize_fp8")
# MIGraphX draws their numbers as it parses, by the clock (src/onnx/parse_randomnormal_ops.cpp).
_RANDOM = ("RandomNormal", "RandomUniform", "Multinomial")
# Fields of a GraphProto. Providers make its name and description from the model's path, and list
# its weights and value types in the order of a hash table, which differs from session to session.
_GRAPH_LABELS, _GRAPH_SETS = (2, 10), (5, 13)


class Uncacheable(Exception):
    """Not all that a program is made from is known. The text says what is missing."""


@dataclass(frozen=True)
class Piece:
    """A part of a model's graph, as the provider hands it to MIGraphX."""

    digest: str
    inputs: dict[str, tuple[int, ...]]  # as declared, with 0 for an open dimension
    files: dict[str, str]  # its external weights: the digest of each path
    size: int  # in bytes, with those files
    outline: Outline

    def file_states(self) -> list[FileState]:
        return [_state(path) for path in self.files]

    def confirm_files(self, states: list[FileState]) -> None:
        """That MIGraphX, reading since `states`, has read what the digest was taken of."""
        for (path, digest), state in zip(self.files.items(), states, strict=True):
            # Times are coarse, and a write through a mapping may not move them at all.
            if _state(path) != state or _digest_of_path(path) != digest:
                raise Uncacheable(f"{path} has changed since the model was loaded")


class Pieces:
    """Those of one loaded model. Each is read once, however often its shapes change."""

    def __init__(self) -> None:
        self._by_place: dict[object, Piece] = {}
        self._file_digests: dict[FileState, str] = {}

    def find(self, request: _native.MigraphxRequest) -> Piece:
        content, folder = request.content, request.folder
        if request.loading:  # the buffer is a temporary, whose address the next piece may get
            return self._read(content, folder)
        # In runs it lasts as long as the model. It begins with its nodes, whose names are its own.
        place = request.address, len(content), bytes(content[:4096]), folder
        if place not in self._by_place:
            self._by_place[place] = self._read(content, folder)
        return self._by_place[place]

    def _read(self, content: memoryview, folder: str) -> Piece:
        outline = read_outline(content)
        if not outline.readable:
            raise Uncacheable("what the provider hands to MIGraphX cannot be read as ONNX")
        if random := sorted(name for name in outline.operators if name.startswith(_RANDOM)):
            raise Uncacheable(f"MIGraphX compiles the numbers of {random[0]} into the program")
        paths = [os.path.join(folder, name) for name in sorted(outline.external_files)]
        files = {path: self._digest_once(path) for path in paths}
        weights = set(outline.initializers)
        inputs = {name: outline.inputs[name] for name in sorted(outline.inputs.keys() - weights)}
        size = len(content) + sum(_status(path).st_size for path in paths)
        return Piece(
            _digest(_digest_of_model(content), *files.values()), inputs, files, size, outline
        )

    def _digest_once(self, path: str) -> str:
        if (state := _state(path)) not in self._file_digests:
            self._file_digests[state] = _digest_of_path(path)
        return self._file_digests[state]


@dataclass(frozen=True)
class Variant:
    """A piece as it is parsed. Within a session, that decides the program."""

    piece: str
    shapes: Shapes
    settings: tuple[tuple[str, str], ...]
    device: int

    @classmethod
    def of(cls, piece: Piece, request: _native.MigraphxRequest) -> "Variant":
        if not request.complete:
            raise Uncacheable("the provider made its options before ortrocm could see them")
        # The built-in provider has one set of options for all pieces, so it has others' shapes too.
        given = {name.decode(errors="surrogateescape"): s for name, s in request.shapes.items()}
        shapes = tuple((name, tuple(given.get(name, own))) for name, own in piece.inputs.items())
        return cls(piece.digest, shapes, tuple(sorted(request.settings.items())), request.device)

    @property
    def target(self) -> str:
        """With its features, like gfx90a:sramecc+:xnack-."""
        return hip.start()[self.device].arch

    def ingredients(
        self, request: _native.MigraphxRequest, callers: tuple[str, ...], cache: CacheSettings
    ) -> "Ingredients":
        """For the request to compile it. `callers`: the paths of the provider's libraries."""
        if not request.complete:
            raise Uncacheable("the provider made its target before ortrocm could see it")
        if any(step in _CALIBRATED for step in request.steps):
            raise Uncacheable("int8 and fp8 programs are calibrated on live inputs")
        gpu = self.target, hip.start()[self.device].name  # cards of one target differ in size
        return Ingredients(self, request.steps, gpu, _build(callers, cache), variables())


@dataclass(frozen=True)
class Ingredients:
    """All that a program is made from."""

    variant: Variant
    steps: list[str]  # quantisation, then the target and the compile options
    gpu: tuple[str, str]
    build: list[str]  # of MIGraphX and ROCm
    variables: list[str]

    @cached_property
    def key(self) -> str:
        """Stored entries go by this, so a change to it needs a new FORMAT."""
        variant, made_by = self.variant, (self.build, self.variables)
        # The hooks put a line break between backend options, which format 1 has run together.
        steps = [step.replace("\n", "") for step in self.steps]
        return _digest(variant.piece, variant.shapes, variant.settings, steps, self.gpu, made_by)

    @property
    def precision(self) -> str | None:
        kinds = [s.removeprefix("quantize_") for s in self.steps if s.startswith("quantize_")]
        return "+".join(kinds) or None


def format_shapes(shapes: Shapes) -> str:
    return " ".join(f"{name}={'x'.join(map(str, shape)) or '()'}" for name, shape in shapes)


@functools.cache
def note_variables() -> set[str]:
    """Call it before MIGraphX first parses a model."""
    return _variables_now()


def variables() -> list[str]:
    """MIGraphX reads most of them once, so after a change nobody knows which value it goes by."""
    if changed := _variables_now() ^ note_variables():
        raise Uncacheable(f"{min(changed).partition('=')[0]} has changed since the first compile")
    return sorted(note_variables())


def _variables_now() -> set[str]:
    return {entry for entry in _native.environment() if entry.startswith(_VARIABLES)}


@functools.cache
def _build(callers: tuple[str, ...], cache: CacheSettings) -> list[str]:
    """MIGraphX's code as it is in memory, and the releases of ROCm's libraries under it."""
    # The GPU target is opened at run time. Everything else is linked.
    pending = [path for caller in callers for path in _native.library_needs(caller)]
    pending += libraries.loaded("libmigraphx_gpu")
    own: dict[str, str] = {}
    others: set[str] = set()
    while pending:
        name = os.path.basename(path := pending.pop())
        if name.startswith("libmigraphx") and path not in own:
            own[path] = digest_of_library(path, cache)
            pending += _native.library_needs(path)
        elif name.startswith(_ROCM_LIBRARIES):
            others.add(f"{os.path.basename(os.path.realpath(path))} {_status(path).st_size}")
    if not own:
        raise Uncacheable("the provider is linked to no library of MIGraphX")
    return sorted([*own.values(), *others])


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _digest_of_model(content: memoryview) -> str:
    in_order: list[str] = []
    by_name: list[str] = []
    for number, field in graph_fields(content):
        if number not in _GRAPH_LABELS:
            digests = by_name if number in _GRAPH_SETS else in_order
            digests.append(hashlib.sha256(field).hexdigest())
    return _digest(in_order, sorted(by_name))


def _digest_of_path(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return digest_of_file(file)
    except OSError as error:
        raise Uncacheable(f"{path} cannot be read: {error.strerror}") from error


def _state(path: str) -> FileState:
    status = _status(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _status(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        raise Uncacheable(f"{path} cannot be read: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise Uncacheable(f"{path} is not a plain file")
    return status
