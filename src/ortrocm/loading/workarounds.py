"""Steps that precede each run, on builds of MIGraphX's provider that need them."""

from collections.abc import Callable
from dataclasses import dataclass

from ortrocm.hardware import hip
from ortrocm.loading.loaded_model import BeforeRun, Shapes, StaleModel


@dataclass(frozen=True)
class Workarounds:
    # Tries whether the provider runs the old program for a new shape. None if it is known not to.
    confuses_shapes: Callable[[], bool] | None = None
    # The caller's stream, where the provider cannot run on it. It may still be writing the inputs.
    stream: int = 0

    def for_new_model(self, *, dynamic: bool) -> list[BeforeRun]:
        steps: list[BeforeRun] = []
        if dynamic and self.confuses_shapes:
            steps.append(_SeenShapes(self.confuses_shapes).admit)
        if self.stream:
            steps.append(lambda shapes: hip.library().wait_for_stream(self.stream))
        return steps


class _SeenShapes:
    """Keeps a native session from meeting two shapes that its provider may take for one.

    AMD's fork finds a program by a hash of the input shapes, but hashes one byte for each dimension
    and not eight (make_hash in migraphx_execution_provider.cc; ROCm/onnxruntime pull request 245).
    Only the lowest byte of some input's first axis is sure to count.
    """

    def __init__(self, confuses_shapes: Callable[[], bool]) -> None:
        self._confuses_shapes = confuses_shapes
        self._first: dict[tuple[str, int], Shapes] = {}

    def admit(self, shapes: Shapes) -> None:
        """`setdefault` is atomic, so of two threads that race with such shapes only one passes."""
        for name, shape in shapes.items():
            first = self._first.setdefault((name, shape[0] % 256 if shape else -1), shapes)
            if first != shapes and self._confuses_shapes():
                raise StaleModel
