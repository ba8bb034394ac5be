"""One program's record, from its first answer until it is trusted or condemned."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ortrocm.verification.rule import Values, Verdict
from ortrocm.verification.tensors import chunks, is_constant, tensors_in

SUSPECTS_TO_CONDEMN = 3
MOST_INPUTS = 6
# A program that only ever repeats inputs that tell nothing, as a benchmark does, is left in peace.
MOST_REPEATS = 1000

Key = tuple[Any, ...]  # The outputs that are asked for, the inputs' names, and their shapes.


@dataclass
class Trial:
    """A program has one for each list of outputs, order of inputs and way of padding that comes."""

    key: Key
    program: Mapping[str, tuple[int, ...]]  # The shapes that the GPU runs.
    is_padded: bool
    scalars: tuple[int, ...] = ()  # The places of the outputs that get a scalar's shape.
    store_pass: Callable[[], None] | None = None
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By each input's fingerprint.
    repeats: int = 0
    suspicion: str = ""  # What was amiss with the latest answer that was suspect or wrong.
    condemned: str | None = None  # Why it is.

    def wants(self, fingerprint: int) -> bool:
        """Only a new input tells more. But a suspect one must get the CPU's answer every time."""
        wanted = self.verdicts.get(fingerprint, Verdict.SUSPECT) is Verdict.SUSPECT
        self.repeats += not wanted
        return wanted

    def record(self, fingerprint: int, verdict: Verdict) -> None:
        """A check that cannot judge does not clear an input that was suspect."""
        is_vague = verdict in (Verdict.UNTELLING, Verdict.UNCLEAR)
        if not (is_vague and self.verdicts.get(fingerprint) is Verdict.SUSPECT):
            self.verdicts[fingerprint] = verdict

    @property
    def suspects(self) -> int:
        return list(self.verdicts.values()).count(Verdict.SUSPECT)

    @property
    def has_had_enough(self) -> bool:
        return len(self.verdicts) >= MOST_INPUTS or self.repeats >= MOST_REPEATS


def fingerprint(feed: Values) -> int:
    """Of every element, since samples of a sparse input would match those of a warm-up on zeros.

    A constant tensor counts as its one value, since warm-ups of many sizes tell no more than one.
    """
    crc = 0
    for tensor in (tensor for name in sorted(feed) for tensor in tensors_in(feed[name])):
        for chunk in [tensor.flat[:1]] if is_constant(tensor) else chunks([tensor]):
            content = ascii(chunk.tolist()).encode() if chunk.dtype == object else chunk.tobytes()
            crc = zlib.crc32(content, crc)
    return crc
