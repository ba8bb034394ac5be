"""One program's record, from its first answer until it is trusted or condemned."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortrocm.verification.rule import Values, Verdict
from ortrocm.verification.tensors import tensors_in

SUSPECTS_TO_CONDEMN = 3
MOST_INPUTS = 6
# A program that only ever repeats inputs that tell nothing, as a benchmark does, is left in peace.
MOST_REPEATS = 1000
_SAMPLED = 251  # A prime, so that the samples do not all fall in one column.


@dataclass
class Trial:
    scalars: tuple[int, ...] = ()  # The places of the outputs that get a scalar's shape.
    store_pass: Callable[[], None] | None = None
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By each input's fingerprint.
    repeats: int = 0
    suspicion: str = ""  # What was the matter with the latest answer that was suspect or wrong.
    condemned: str | None = None  # Why it is.

    def wants(self, fingerprint: int) -> bool:
        """Only a new input tells more. But a suspect one must get the CPU's answer every time."""
        wanted = self.verdicts.get(fingerprint, Verdict.SUSPECT) is Verdict.SUSPECT
        self.repeats += not wanted
        return wanted

    @property
    def suspects(self) -> int:
        return sum(verdict is Verdict.SUSPECT for verdict in self.verdicts.values())

    @property
    def is_fruitless(self) -> bool:
        """After a suspect input, only an agreement clears the program."""
        has_had_enough = len(self.verdicts) >= MOST_INPUTS or self.repeats >= MOST_REPEATS
        return has_had_enough and not self.suspects


def fingerprint(feed: Values) -> int:
    """Of samples spread over each input, so that it costs the same for any size.

    Inputs that differ in only a few elements may count as one, which favours the GPU.
    """
    tensors = (tensor for name in sorted(feed) for tensor in tensors_in(feed[name]))
    return hash(tuple(map(_samples, tensors)))


def _samples(tensor: Any) -> tuple[object, ...]:
    step = max(tensor.size // _SAMPLED, 1) | 1
    samples = tensor.flat[::step]
    return tensor.shape, repr(
        samples.tolist()
    ) if samples.dtype == np.object_ else samples.tobytes()
