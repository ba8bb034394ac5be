"""The feed that `ortrocm verify` runs: read from a file, checked against the model, or made up."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortrocm.model.feeds import make_feed

_LENGTH = 32  # Of an open dimension. Many image models need a multiple of it.
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_HOW_TO_WRITE = 'Write it with numpy.savez("FILE.npz", NAME=array).'


def read_feed(path: str) -> dict[str, Any]:
    """Nothing is unpickled, since a file from a bug report could then run any code."""
    feed = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with archive.open(member) as file:
                    feed[name] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise ValueError(f"Cannot read the inputs {path!r}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{path!r} is not a sound .npz file ({error}). {_HOW_TO_WRITE}") from None
    except ValueError as error:
        problem = "holds pickled objects" if "pickle" in str(error) else f"is no array ({error})"
        raise ValueError(
            f"{name!r} in {path!r} {problem}. Only arrays of numbers or text are read. "
            f"{_HOW_TO_WRITE}"
        ) from None
    return feed


def check_feed(feed: Mapping[str, Any], inputs: Sequence[Any], optional: Sequence[Any]) -> None:
    """`inputs` and `optional` are a session's inputs, and the weights that a feed may override."""
    known = {argument.name: argument for argument in (*inputs, *optional)}
    listed = ", ".join(map(repr, known)) or "none"
    if unknown := [name for name in feed if name not in known]:
        raise ValueError(f"The model has no input {unknown[0]!r}. Its inputs are {listed}.")
    needed = [argument for argument in inputs if not argument.type.startswith("optional")]
    if missing := [argument for argument in needed if argument.name not in feed]:
        raise ValueError(f"The input {missing[0].name!r} is missing. It is {_form(missing[0])}.")
    for name, value in feed.items():
        if isinstance(value, np.ndarray) and not _fits(value, known[name]):
            raise ValueError(
                f"The input {name!r} is {value.dtype}{list(value.shape)}, but the model wants "
                f"{_form(known[name])}."
            )


def made_up_feeds(shapes: dict[str, list[int]], inputs: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """The most telling first. A model may refuse it, if its whole numbers are sizes or divisors."""
    for length in (_LENGTH, 1):
        plain = make_feed(shapes, inputs, length)
        yield {name: _varied(value, seed) for seed, (name, value) in enumerate(plain.items())}
        yield plain


def _varied(value: Any, seed: int) -> Any:
    """Whole numbers become a mix of 0 and 1, which suits both indices and masks."""
    generator = np.random.default_rng(seed)
    if value.dtype.kind == "f":
        return np.asarray(generator.random(value.shape, np.float32), value.dtype)
    if value.dtype.kind not in "iub" or value.size < 2:
        return value
    varied = generator.integers(0, 2, value.shape, np.uint8).astype(value.dtype)
    varied.flat[0], varied.flat[-1] = 1, 0
    return varied


def _element(argument: Any) -> str:
    element: str = argument.type.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_NAMES.get(element, element)


def _form(argument: Any) -> str:
    if not argument.type.startswith("tensor("):
        return f"a {argument.type}"
    sizes = ", ".join("?" if size is None else str(size) for size in argument.shape)
    return f"{_element(argument)}[{sizes}]"


def _fits(value: Any, argument: Any) -> bool:
    if not argument.type.startswith("tensor("):
        return True  # ONNX Runtime will be the judge.
    if _element(argument) != ("string" if value.dtype.kind in "OSU" else value.dtype.name):
        return False
    declared = argument.shape or [None] * value.ndim  # It is empty for an unknown rank too.
    pairs = zip(declared, value.shape, strict=False)
    return len(declared) == value.ndim and all(d == n for d, n in pairs if isinstance(d, int))
