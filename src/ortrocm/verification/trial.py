"""One program's record, from its first answer until it is trusted or condemned."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from ortrocm.verification.rule import Values, Verdict
from ortrocm.verification.tensors import chunks, tensors_in

SUSPECTS_TO_CONDEMN = 3
MOST_INPUTS = 6
# A program that only ever repeats inputs that tell nothing, as a benchmark does, is left in peace.
MOST_REPEATS = 1000

Program = frozenset[tuple[str, tuple[int, ...]]]  # The shape of each input, by its name.


@dataclass
class Trial:
    """A program has one for each list of outputs, and each order of inputs, that is asked for."""

    program: Program
    scalars: tuple[int, ...] = ()  # The places of the outputs that get a scalar's shape.
    store_pass: Callable[[], None] | None = None
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # By each input's fingerprint.
    repeats: int = 0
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
    def is_fruitless(self) -> bool:
        """After a suspect input, only an agreement clears the program."""
        has_had_enough = len(self.verdicts) >= MOST_INPUTS or self.repeats >= MOST_REPEATS
        return has_had_enough and not self.suspects


def fingerprint(feed: Values) -> int:
    """Of every element, since samples of a sparse input would match those of a warm-up on zeros."""
    crc = 0
    for chunk in chunks([tensor for name in sorted(feed) for tensor in tensors_in(feed[name])]):
        content = ascii(chunk.tolist()).encode() if chunk.dtype == object else chunk.tobytes()
        crc = zlib.crc32(content, crc)
    return crc
