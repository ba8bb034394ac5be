"""Starts ortrocm-compiler, the native program in csrc/compiler/program, and says when it cannot."""

import functools
import os
import resource
import weakref
from collections.abc import Iterator
from pathlib import Path

from ortrocm import _native
from ortrocm.compiling.job import Job
from ortrocm.errors import ProbeError
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.memory import memory_info
from ortrocm.memory import host
from ortrocm.memory.account import SessionAccount
from ortrocm.sharing.holding import HIP_MEMORY
from ortrocm.sizes import GIB, MIB, format_size

PROGRAM = Path(_native.__file__).with_name("ortrocm-compiler")
_WORKSPACES = 128 * MIB  # What libraries such as BLAS take for themselves.
# Besides two programs. It covers the child's HIP, and the workspaces of BLAS that each program has.
_WITHIN_A_LIMIT = HIP_MEMORY + _WORKSPACES
# Besides the weights. HIP takes 142 MiB for a process's first queue, unseen by the guard, and
# aborts where it cannot. The rest is left for the runs that go on meanwhile, here and elsewhere.
_ON_THE_GPU = GIB
# The file that it reads, the parsed model, the compiled one, and the file that it writes.
_HOST_COPIES, _ON_THE_HOST = 4, 256 * MIB


class MemoryFile:
    """A file with no name and on no disk, so that weights which came from memory stay there."""

    def __init__(self, content: memoryview | bytes = b"") -> None:
        self.descriptor = os.memfd_create("ortrocm-program")
        weakref.finalize(self, _close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(content)

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"


def obstacle(job: Job, account: SessionAccount, callers: tuple[str, ...]) -> str | None:
    """Why this job must be compiled in place. `callers`: the paths of the provider's libraries."""
    size, cap = job.piece.size, account.lowest_cap()
    if not (account.guarded and account.total):
        return "the guard is off, or the GPU's size is not known"
    if cap and cap < 2 * size + _WITHIN_A_LIMIT:
        return f"a limit of {format_size(cap)} leaves no room for a second program"
    try:
        free = memory_info(account.device).free if cap else account.room()
    except ProbeError:
        return "the GPU's free memory is not known"
    if free < 2 * size + _ON_THE_GPU:
        return f"the GPU has only {format_size(free)} free"
    if replaced := _replaced([path for _, path in _libraries(callers)]):
        return f"{replaced} has been replaced since it was loaded"
    return file_obstacle(job)


def file_obstacle(job: Job) -> str | None:
    """Why this job's program cannot pass through a MemoryFile."""
    if (spare := host.spare_bytes()) < _HOST_COPIES * job.piece.size + _ON_THE_HOST:
        return f"the host can spare only {format_size(spare)}"
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        return "the size of files is limited"
    return None


def start(
    job: Job,
    account: SessionAccount,
    callers: tuple[str, ...],
    files: tuple[MemoryFile, MemoryFile],
) -> Iterator[_native.CompilingProcess | None]:
    """Yields None for as long as another compile has the turn. `files`: the model, the program."""
    words = [f"{name}={value}" for name, value in (*_libraries(callers), *_settings(job, account))]
    # MIGraphX reads the C environment, which the key was made from.
    texts = [[os.fsencode(text) for text in each] for each in (words, _native.environment())]
    memory = account.new_model(pooled=False, one_run_at_a_time=False)
    descriptors = [file.descriptor for file in files]
    while True:
        yield _native.CompilingProcess.start(
            memory,
            os.fsencode(PROGRAM),
            texts[0],
            texts[1],
            descriptors[0],
            descriptors[1],
            HIP_MEMORY,
        )


def least_need(outcome: _native.CompileOutcome) -> int:
    """What a compile in place would need too, if the child was refused an allocation. Else 0.

    Too high a figure would fail a model that fits. So it leaves out the child's HIP, and what its
    libraries may have taken once for the process, since the parent may have that already.
    """
    return max(outcome.wanted - min(outcome.held, _WORKSPACES), 0)


def _settings(job: Job, account: SessionAccount) -> Iterator[tuple[str, object]]:
    variant, gpu = job.variant, hip.start()[job.variant.device]
    yield from {"ordinal": variant.device, "address": gpu.pci_address, "arch": gpu.arch}.items()
    yield "total", account.total
    if job.piece.files:
        yield "reads_files", 1
    if job.folder:
        yield "folder", job.folder if os.path.isabs(job.folder) else f"{os.getcwd()}/{job.folder}"
    for name, shape in variant.shapes:
        if name in job.shaped:
            yield "shape", f"{' '.join(map(str, shape))}:{name}"
    yield from variant.settings
    yield from (step.partition("=")[::2] for step in job.ingredients.steps)


@functools.cache
def _libraries(callers: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each after those that it needs, so that the loader has nothing to search for."""
    needs = [path for caller in callers for path in _native.library_needs(caller)]
    api = [path for path in needs if os.path.basename(path).startswith("libmigraphx_c")][:1]
    runtime = libraries.candidates(libraries.HIP)[0]
    words: list[tuple[str, str]] = [("hip_library", runtime)]
    words += [("migraphx_library", path) for path in api]
    seen: set[str] = set()

    def add(name: str, path: str) -> None:
        if path not in seen:
            seen.add(path)
            for needed in _native.library_needs(path):
                add(name, needed)
            words.append((name, path))

    add("hip_needs", runtime)
    for path in (*api, *libraries.loaded("libmigraphx_gpu")):
        add("migraphx_needs", path)
    return words


def _replaced(paths: list[str]) -> str | None:
    """After an upgrade, the child would make another MIGraphX's program under this one's key."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    mapped = {line.split(None, 5)[-1] for line in lines}  # A replaced file has " (deleted)" added.
    return next((path for path in paths if os.path.realpath(path) not in mapped), None)


def _close(descriptor: int) -> None:
    """A file object's own close is not replaced by gevent, whose os.close may switch greenlets."""
    open(descriptor, "rb", buffering=0).close()
