"""Fits a request to the build of a provider that is installed.

AMD's own wheels and newer plugins differ from the builds in ort/versions.py, and no version number
tells how. So each difference is found in the loaded library, or by a trial.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable

from ortrocm import _native
from ortrocm.hardware import libraries
from ortrocm.providers.choice import Choice
from ortrocm.providers.options import OF_SOME_BUILDS, USER_STREAM
from ortrocm.providers.trial import Trials

log = logging.getLogger(__name__)

# HIP's other ways to take GPU memory. AMD's fork takes its scratch and its staging buffers so.
_UNGUARDED = re.compile(r"hip(Malloc(?!Host$)\w+|ExtMalloc\w+|MemAllocPitch|MemCreate)")


def without_lacking_options(choice: Choice, trials: Trials) -> tuple[Choice, int]:
    """Also returns the caller's stream if the provider cannot take it, and otherwise 0."""
    providers, stream = dict(choice.providers), 0
    for provider in choice.amd:
        given = providers[provider.name]
        doubtful = sorted(given.keys() & OF_SOME_BUILDS.get(provider.dialect, ()))
        if lacking := [name for name in doubtful if trials.lacks_option(provider, name)]:
            log.warning("This build of %s lacks %s", provider.name, ", ".join(lacking))
            providers[provider.name] = {k: v for k, v in given.items() if k not in lacking}
        if USER_STREAM in lacking:
            stream = _address(given[USER_STREAM])
    return dataclasses.replace(choice, providers=providers), stream


def shape_trial(choice: Choice, trials: Trials) -> Callable[[], bool] | None:
    """For a build that may run the old program for a new shape, the trial that tells."""
    doubted = (p for p in choice.amd if p.compiles_for_each_shape and not p.is_tested_build())
    return next((functools.partial(trials.confuses_shapes, p) for p in doubted), None)


def unguarded_allocation(choice: Choice) -> str | None:
    """Why the guard does not see all that the providers allocate, or None."""
    for provider in choice.amd:
        for path in libraries.loaded(provider.library):
            if name := min(filter(_UNGUARDED.fullmatch, _native.library_imports(path)), default=""):
                return (
                    f"this build of {provider.name} takes some of its memory with {name}, which "
                    "the guard does not see; only the rest counts"
                )
    return None


def _address(stream: str) -> int:
    if not (stream.isascii() and stream.isdigit() and int(stream) < 2**64):
        raise ValueError(f"Cannot read {USER_STREAM}={stream!r}. Give the stream's address.")
    return int(stream)
