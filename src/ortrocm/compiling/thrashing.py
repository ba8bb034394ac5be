"""Notices that the programs in use do not fit together, so that runs keep loading them."""

import math
from collections import Counter

from ortrocm import postponed_log
from ortrocm.compiling.cache_key import Variant
from ortrocm.memory.account import SessionAccount
from ortrocm.sizes import MIB

log = postponed_log.get_logger(__name__)

# A program is loaded once when its shape first comes back, and may give way now and then.
_MOST_LOADS = 4


class Thrashing:
    def __init__(self, model: str, account: SessionAccount, most_kept: int) -> None:
        self._model, self._account, self._most_kept = model, account, most_kept
        self._loads = Counter[Variant]()
        self._sizes: dict[Variant, int] = {}  # What each holds of its own on the GPU.
        self._warned = False

    def forget(self) -> None:
        """Call it when programs are dropped for idleness, which is no sign of a shortage."""
        self._loads.clear()
        self._sizes.clear()

    def note_return(self, variant: Variant, size: int, loaded: set[Variant]) -> None:
        """A shape has come back, and its program was no longer there."""
        self._loads[variant] += 1
        self._sizes[variant] = size
        if self._warned or self._loads[variant] < _MOST_LOADS:
            return
        self._warned = True
        shapes = sum(each.piece == variant.piece for each in {*self._sizes, *loaded})
        missing = sum(size for each, size in self._sizes.copy().items() if each not in loaded)
        needed = math.ceil((self._account.usage().peak + missing) / MIB)
        if shapes > self._most_kept:
            advice = f"At most {self._most_kept} are kept, so give the inputs fewer sizes"
        else:
            advice = (
                f'They need memory_limit="{needed}MiB" or more, that much free on the GPU, and '
                "room on the host for a copy of the weights for each"
            )
        log.warning(
            "The programs for the %d shapes of %s do not stay loaded, and runs keep waiting for "
            "them. %s.",
            shapes,
            self._model,
            advice,
        )
