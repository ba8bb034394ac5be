"""The digest of a loaded library's code. MIGraphX has 440 MB of it, so the cache remembers each."""

import contextlib
import hashlib
import json
import os
import re
import time

from ortrocm import _native
from ortrocm.compiling.cache_folder import open_folder
from ortrocm.settings import CacheSettings

_SAMPLE = 2**16
# File times are coarse, so a file that has only just changed could change again unnoticed.
_SETTLED_AFTER = 2  # seconds

_known: dict[str, str] = {}  # by path; a loaded library stays as it is


def digest_of_library(path: str, settings: CacheSettings) -> str:
    if path not in _known:
        _known[path] = _remembered(path, settings)
    return _known[path]


def _remembered(path: str, settings: CacheSettings) -> str:
    image = _native.library_image(path)
    if settings.folder and (name := _name_of_note(path, image)):
        with contextlib.suppress(OSError), open_folder(settings) as folder:
            digest = folder.notes.read(name)
            if not (isinstance(digest, str) and re.fullmatch("[0-9a-f]{64}", digest)):
                folder.notes.write(name, digest := _digest(image))
            return digest
    return _digest(image)


def _name_of_note(path: str, image: list[memoryview]) -> str | None:
    """By the file that is mapped and its time of change, which no program can set.

    Another machine that shares the cache may have the same numbers, so the ends of the image count
    too. They hold the linker's build ID and the symbol table.
    """
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
        with open("/proc/self/maps", "rb") as maps:
            # A file that has been replaced since it was mapped has " (deleted)" after its path.
            is_mapped = b" %s\n" % os.fsencode(real) in maps.read()
    except OSError:
        return None
    if not is_mapped or time.time() - status.st_ctime < _SETTLED_AFTER:
        return None
    # The device's number is left out, since a container gets a new one at each start.
    file = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    ends = [end for part in image for end in (part[:_SAMPLE], part[-_SAMPLE:])]
    return f"library-{_digest([memoryview(repr(file).encode()), *ends])}"


def _digest(parts: list[memoryview]) -> str:
    digests = [hashlib.sha256(part).hexdigest() for part in parts]
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
