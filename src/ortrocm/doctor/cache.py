"""Checks that MIGraphX's programs can be stored, without making the cache's folder."""

import errno
import os
import shutil
from pathlib import Path

from ortrocm import settings
from ortrocm.compiling.cache_folder import FORMAT, open_folder
from ortrocm.doctor.finding import WARNING, Finding, lines
from ortrocm.text import printable


def check() -> list[Finding]:
    wanted = settings.cache_settings({})
    try:
        if wanted.folder:
            _probe(wanted, wanted.folder)
    except OSError as error:
        cause = lines(
            printable(f"The compile cache {wanted.folder} cannot be used: {error.strerror}."),
            "MIGraphX then compiles whatever the cache lacks at every start, which takes minutes.",
        )
        variable = (
            "The provider's own cache variable" if wanted.of_provider else "ORTROCM_CACHE_DIR"
        )
        fix = f"# Mend that folder. {variable} names another one."
        return [Finding("cache", WARNING, cause, fix)]
    return []


def _probe(wanted: settings.CacheSettings, folder: str) -> None:
    """Raises what a session would meet."""
    try:
        with open_folder(wanted, create=False):
            pass
    except FileNotFoundError:
        if not os.path.isabs(folder):  # This user has no home folder.
            raise
    path = Path(folder, f"migraphx-v{FORMAT}")
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, f"{nearest} cannot be written")
    if not shutil.disk_usage(nearest).free:
        raise OSError(errno.ENOSPC, "its disk is full")
