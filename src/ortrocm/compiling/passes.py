"""Remembers, in a program's cache entry, that its answer has agreed with the CPU's."""

import hashlib
import logging
from dataclasses import dataclass

from ortrocm.compiling.cache_folder import open_folder
from ortrocm.settings import CacheSettings

log = logging.getLogger(__name__)

_RULE = 1  # Raise it when programs that have passed should be checked again.


@dataclass(frozen=True)
class Passes:
    """Of the programs that have served one run. With no keys, nothing is remembered.

    A `check` names what was compared, by its repr: the outputs, and the inputs' shapes.
    """

    settings: CacheSettings | None = None
    keys: tuple[str, ...] = ()  # One for each piece of the model.

    def has(self, check: object) -> bool:
        return self._in_cache(check, add=False)

    def add(self, check: object) -> None:
        self._in_cache(check, add=True)

    def _in_cache(self, check: object, *, add: bool) -> bool:
        if not (self.keys and self.settings and self.settings.folder):
            return False
        digest = hashlib.sha256(ascii((_RULE, self.keys, check)).encode()).hexdigest()
        try:
            with open_folder(self.settings, create=False) as folder:
                if add:
                    folder.add_pass(self.keys[0], digest)
                return folder.has_pass(self.keys[0], digest)
        except OSError as error:  # The entry may be gone, or the folder read-only.
            log.debug("The cache has no record of checks: %s", error)
            return False
