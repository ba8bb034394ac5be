"""Which step of a vendor's library has caused an error, as the hooks saw it. No text decides."""

import enum


class Step(enum.IntEnum):
    """As in csrc/memory/call.h."""

    COMPILE = 0  # MIGraphX has failed to parse, quantise or compile
    RUN = 1  # MIGraphX has failed to run a program
    SEARCH = 2  # MIOpen has failed to find a convolution's algorithm


def failed_step(error: BaseException) -> Step | None:
    number = getattr(error, "_failed_step", None)
    return None if number is None else Step(number)


def failure_reason(error: BaseException) -> str:
    """What MIGraphX printed as that step failed. It is empty if the hooks did not see it."""
    return bytes(getattr(error, "_failure_reason", b"")).decode(errors="replace")
