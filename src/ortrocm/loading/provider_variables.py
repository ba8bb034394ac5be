"""ONNX Runtime's own variables, which a provider reads each time that a model is loaded.

Programs set one, such as ORT_MIGRAPHX_FP16_ENABLE, for a single session. It must not change the
answers of another that happens to be loaded again meanwhile.
"""

import contextlib
import os
from collections.abc import Iterator


def current() -> dict[str, str]:
    return {name: value for name, value in os.environ.copy().items() if name.startswith("ORT_")}


@contextlib.contextmanager
def as_they_were(then: dict[str, str]) -> Iterator[None]:
    now = current()
    _change(now, then)
    try:
        yield
    finally:
        _change(then, now)


def _change(old: dict[str, str], new: dict[str, str]) -> None:
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    os.environ.update(new.items() - old.items())
