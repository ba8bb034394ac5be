"""What `ortrocm.verify` returns."""

from dataclasses import dataclass

SAME, DIFFERENT, CANNOT_JUDGE = "same", "different", "cannot judge"


@dataclass(frozen=True)
class ComparedOutput:
    """The errors are None where values cannot be subtracted, as when the shapes differ."""

    name: str
    verdict: str
    reason: str  # Empty if it is the same.
    relative_error: float | None  # The norm of the difference, as a share of the CPU's norm.
    largest_error: float | None


@dataclass(frozen=True)
class FaultyNode:
    """A node of the model's main graph. Its name may be empty, but its index is always its own."""

    index: int
    name: str
    op_type: str
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        named = f" {self.name!r}" * bool(self.name)
        return f"{self.op_type}{named} (node {self.index}, which gives {', '.join(self.outputs)})"


@dataclass(frozen=True)
class Verification:
    """How a model's answers on the GPU compare with those on the CPU."""

    verdict: str  # "same", "different" or "cannot judge"
    outputs: tuple[ComparedOutput, ...]  # Empty if either side gave no answer.
    node: FaultyNode | None  # The first at fault, if the verdict is "different" and one was found.
    reason: str  # Why the verdict is what it is.

    def __bool__(self) -> bool:
        """So that `assert ortrocm.verify(...)` can fail."""
        return self.verdict == SAME
