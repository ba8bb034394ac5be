"""Has Python programs that this process starts patch themselves, through PYTHONPATH."""

import os

_AS_CUDA = "_ORTROCM_AS_CUDA"  # how `ortrocm run --as-cuda` reaches the program


def as_cuda() -> bool:
    return os.environ.get(_AS_CUDA) == "1"


def patch_children(*, as_cuda: bool = False) -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    search_path = os.environ.get("PYTHONPATH")
    others = [entry for entry in search_path.split(":") if entry != folder] if search_path else []
    os.environ["PYTHONPATH"] = ":".join([folder, *others])
    if as_cuda:
        os.environ[_AS_CUDA] = "1"
