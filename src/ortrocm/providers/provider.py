"""What ortrocm must know of an execution provider in order to manage it."""

from typing import Any

from ortrocm.hardware.device import Device
from ortrocm.memory.guard import Hooked
from ortrocm.providers.options import Options, without_settings


class Provider:
    name: str
    library: str  # its file in ONNX Runtime's package
    hooked: Hooked  # the libraries that take most of its memory
    # It then reads the weights again, and replaces its program: runs must not overlap.
    compiles_for_each_shape = False
    # Options with which starting it loads its library, and takes no GPU memory.
    only_to_load: tuple[tuple[str, str], ...] = ()
    limits_its_arena = False  # by an option, which needs no guard

    def attach(self, given: Options, device: Device, arena_limit: int | None) -> Options:
        """The options that put it on this GPU."""
        return {**without_settings(given), "device_id": str(device.index)}

    def frugal(self, options: Options) -> Options:
        """The options with which its arena takes the least, for a session that has run short."""
        return options

    def allocator_obstacle(self, given: Options) -> str | None:
        """Why our allocator cannot serve it with these options, if it cannot."""
        raise NotImplementedError

    def foreign_allocator(self, given: Options) -> str | None:
        """Why its tensors are beyond any limit, if they are."""
        return None

    def can_trim_arena(self, given: Options) -> bool:
        return True

    def correct_report(self, reported: Options, limit: int | None) -> None:
        """Makes its reported options mean the same when they are passed back in."""

    def caveat(self, device: Device, session_options: Any) -> str | None:
        """What the user must be warned of."""
        return None
