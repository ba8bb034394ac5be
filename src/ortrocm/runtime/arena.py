"""Keeps ONNX Runtime's arena close to what a model needs.

With kSameAsRequested the arena takes exactly what is asked for, but a cached block is useless to
a larger request, so growing inputs pile up dead blocks. Trimming before they do avoids that.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy
import onnxruntime
from onnxruntime.capi._pybind_state import Fail, SessionIOBinding

if TYPE_CHECKING:
    from ortrocm._guard import Account

# Memory can grow with an input's values as well as its shape. Past this much of what the largest
# input needed, the arena is trimmed whatever the input.
_TOLERATED_GROWTH = 1.5
# With no block to spare, an input that is smaller overall but longer in one dimension puts a small
# tensor into the largest block, and the arena takes a second one.
_SPARE_SHARE = 0.13


class Arena:
    def __init__(self, native: Any, device_index: int, account: "Account | None") -> None:
        self.native = native
        self._device_index = device_index
        self._account = account
        self._largest_input = -1  # since the last trim
        self._inputs_vary = False
        self._need_per_root_size = 0.0  # the need grows at least with the root of `input_size`
        self._ceiling = 0.0
        self._spare: Any = None

    @property
    def _held(self) -> int:
        return self._account.held if self._account else 0

    def suits(self, size: int) -> bool:
        """Whether its cached blocks will serve an input of this size."""
        if size < self._largest_input:
            self._inputs_vary = True
        elif size > self._largest_input:
            return False
        return self._held <= self._ceiling

    def suited(self) -> tuple[int, int, int] | None:
        """The sizes, and the most held, for which `suits` is true and has nothing to learn."""
        if (largest := self._largest_input) not in range(2**64):
            return None
        return 0 if self._inputs_vary else largest, largest, int(self._ceiling)

    @contextlib.contextmanager
    def refitted(self, size: int, *, with_spare: bool) -> Iterator[None]:
        """Empties the arena for a run that will lay it out anew."""
        outgrown = self._held if size <= self._largest_input else 0
        self.trim()
        if with_spare and self._inputs_vary and self._account:
            expected = self._need_per_root_size * math.sqrt(size)
            self._account.call(self._take_spare, (int(_SPARE_SHARE * expected),))
        before = self._held
        try:
            yield
        finally:
            self._spare = None
        self._largest_input = max(self._largest_input, size)
        self._need_per_root_size = max(self._held - before, 0) / math.sqrt(size or 1)
        self._ceiling = max(self._ceiling, outgrown, _TOLERATED_GROWTH * self._held)

    def trim(self) -> None:
        """The arena shrinks only at the end of a run, so start one that is already cancelled."""
        self._largest_input, self._spare = -1, None
        options = onnxruntime.RunOptions()
        device = f"gpu:{self._device_index}"
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", device)
        options.terminate = True
        options.log_severity_level = 4
        try:
            self.native.run([self.native.outputs_meta[0].name], {}, options)
        except Fail as error:
            if "terminate" not in str(error):
                raise

    def start_small(self) -> None:
        """A doubling arena never gives back its first region, so make that one tiny."""
        self._take_spare(1)
        self._spare = None

    def _take_spare(self, size: int) -> None:
        """Binding an input is the one way to make the arena allocate without running anything."""
        tensors = [i.name for i in self.native.inputs_meta if i.type.startswith("tensor")]
        if size and tensors:
            self._spare = spare = SessionIOBinding(self.native)
            with contextlib.suppress(Exception):  # near the limit the run does without
                spare.bind_input(tensors[0], numpy.zeros(size, numpy.uint8))


def input_size(values: Iterable[Any]) -> int:
    """Ranks inputs by the memory they will need. Attention grows with the square of the length."""
    size = 0
    for value in values:
        try:
            size += value.size * max(value.shape)
        except (AttributeError, TypeError, ValueError):
            if isinstance(value, list | tuple):
                size += _list_size(value)
            elif (
                isinstance(value, onnxruntime.OrtValue) and value.has_value() and value.is_tensor()
            ):
                size += shape_size(value.shape())
            else:
                size += 1
    return size


def _list_size(values: Sequence[Any]) -> int:
    """A list is a sequence of tensors, or one tensor written out number by number."""
    shape, element = [], values
    while isinstance(element, list | tuple) and element:
        shape.append(len(element))
        element = element[0]
    return input_size(values) if getattr(element, "shape", ()) else shape_size(shape)


def shape_size(shape: Sequence[int]) -> int:
    return math.prod(shape) * max(shape, default=1)
