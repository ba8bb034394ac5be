"""What a session holds in place of its native one after close() or a fork."""

from typing import NoReturn

from ortrocm.errors import OrtRocmError


class Unusable:
    """Every method of a session goes through the native one, so none needs its own check."""

    def __init__(self, reason: str, kind: type[OrtRocmError] = OrtRocmError) -> None:
        self._reason, self._kind = reason, kind

    def refuse(self) -> NoReturn:
        raise self._kind(self._reason)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"<{self._reason}>"
