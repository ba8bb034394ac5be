"""Finds the change to the environment that makes a failing trial pass, by trying each.

A library in the wrong release or a stale variable can fail in any words, or with none.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ortrocm.doctor import rocm, shell
from ortrocm.doctor.finding import lines
from ortrocm.doctor.shell import SEARCH_PATH, Changes
from ortrocm.text import printable

SECONDS = 120  # after which no more are begun

# The visibility masks stay: on a shared host the GPUs that they hide are somebody else's.
_SETTING = re.compile(
    r"(?!.*_VISIBLE_DEVICES$)"
    r"(LD_PRELOAD$|(AMD|GPU|HIP|HIPBLASLT|HSA|MIGRAPHX|MIOPEN|ORT|ORTROCM|ROC|ROCBLAS)_)"
)
# Not those that the loader takes by soname from a folder of their own, such as libc.
_REPLACEABLE = re.compile(r"lib(stdc\+\+|gcc_s|drm|amd|hip|hsa|roc|rccl|MIOpen|migraphx)")
_BY_LOADER = re.compile(r"(/[^:\n]*\.so[\d.]*): (?:version `|file too short|invalid ELF header)")

Passes = Callable[[Changes], bool]


@dataclass(frozen=True)
class Remedy:
    cause: str
    changes: Changes
    remark: str = ""

    @property
    def fix(self) -> str:
        tried = "# The doctor has tried this, and it works:"
        return lines(tried, shell.exports(self.changes), self.remark)


def first_that_works(remedies: Iterable[Remedy], passes: Passes) -> Remedy | None:
    deadline = time.monotonic() + SECONDS
    for remedy in remedies:
        if passes(remedy.changes):
            return remedy
        if time.monotonic() > deadline:
            break
    return None


def without_variables(passes: Passes) -> Iterator[Remedy]:
    """The fewest variables that must go, if the trial passes with none."""
    names = sorted(filter(_SETTING.match, os.environ))
    if not names or not passes(dict.fromkeys(names)):
        return
    for name in list(names):
        if (rest := [other for other in names if other != name]) and passes(dict.fromkeys(rest)):
            names = rest
    settings = " and ".join(f"{name}={os.environ[name]!r}" for name in names)
    yield Remedy(f"The cause is {settings}.", dict.fromkeys(names))


def blamed_copies(evidence: str) -> list[str]:
    """The files that the loader has rejected."""
    return list(dict.fromkeys(_BY_LOADER.findall(evidence)))


def with_other_copies(libraries: Iterable[str], searched: Iterable[str] = ()) -> Iterator[Remedy]:
    """`libraries` are the copies that the loader took, the most suspect first."""
    known = [*shell.search_path(), *searched, *rocm.folders(), *rocm.system_folders()]
    tried: list[Changes] = []
    for library in filter(lambda path: _REPLACEABLE.match(os.path.basename(path)), libraries):
        soname = re.sub(r"(\.so\.\d+).*", r"\1", os.path.basename(library))
        copies = {f: os.path.realpath(f"{f}/{soname}") for f in known}
        copies = {folder: copy for folder, copy in copies.items() if os.path.exists(copy)}
        holders = [folder for folder, copy in copies.items() if copy == os.path.realpath(library)]
        for other in dict.fromkeys(f for f in copies if f not in holders):
            cause = printable(f"The loader takes {library}, which hides {other}/{soname}.")
            for changes in _ways_to_prefer(other, soname, holders):
                if changes not in tried:
                    tried.append(changes)
                    yield Remedy(cause, changes, _lasting_fix(library))


def _ways_to_prefer(folder: str, soname: str, holders: list[str]) -> Iterator[Changes]:
    if folder not in rocm.system_folders():
        yield shell.with_folders_first([folder])
    if (rest := [f for f in shell.search_path() if f not in holders]) != shell.search_path():
        yield {SEARCH_PATH: ":".join(rest) or None}
    # conda's Python has its own lib in an RPATH, which goes before LD_LIBRARY_PATH.
    preloaded = filter(None, [f"{folder}/{soname}", os.environ.get("LD_PRELOAD")])
    yield {"LD_PRELOAD": ":".join(preloaded)}


def _lasting_fix(library: str) -> str:
    command = conda_update(library)
    return f"# Or for good: {command}" if command else ""


def conda_update(library: str) -> str:
    """The command that renews it, if it is a conda environment's libstdc++."""
    prefix = os.path.dirname(os.path.dirname(os.path.normpath(library)))
    if "/libstdc++" not in library or not os.path.isdir(f"{prefix}/conda-meta"):
        return ""
    return f"conda install -p {shell.quote(prefix)} -c conda-forge 'libstdcxx-ng>=13'"
