"""What ortrocm must know of an execution provider in order to manage it."""

from collections.abc import Mapping
from typing import Any

from ortrocm.hardware.device import Device
from ortrocm.memory.guard import Hooked
from ortrocm.providers.options import Options, without_settings


class Provider:
    name: str
    library: str  # its file's name
    hooked: Hooked  # the libraries that take most of its memory
    # It then reads the weights again, and replaces its program: runs must not overlap.
    compiles_for_each_shape = False
    # Options with which starting it loads its library, and takes no GPU memory.
    only_to_load: tuple[tuple[str, str], ...] = ()
    limits_its_arena = False  # by an option, which needs no guard
    is_plugin = False  # it is registered, and then attached to the session options

    @property
    def dialect(self) -> str:
        """The table in options.py that has its options."""
        return self.name

    def is_tested_build(self) -> bool:
        """Whether the loaded library is one that ort/versions.py knows."""
        return True

    def waits_for_its_kernels(self) -> bool:
        """If each node returns only when the GPU is done, no stream can break the stream rule."""
        return False

    def register(self, device: Device) -> str | None:
        """Makes a plugin known to ONNX Runtime. Says what is wrong if it cannot serve this GPU."""
        return None

    def request(
        self, session_options: Any, providers: Mapping[str, Options]
    ) -> tuple[list[str], list[Options]]:
        """The providers for `initialize_session`. It may change the options, so pass a copy."""
        return list(providers), list(providers.values())

    def amend(self, native: Any, options: Options) -> Options:
        """The options that this session needs. If they are others, it is made again."""
        return options

    def explain_amendment(self, given: Options, amended: Options) -> str | None:
        """The plan's line on what `amend` has changed, if anything."""
        return None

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
