"""Has Python programs that this process starts patch themselves, through PYTHONPATH."""

import os

# How `ortrocm run` and its flags reach the program.
LAUNCHED, AS_CUDA, VERBOSE = "_ORTROCM_RUN", "_ORTROCM_AS_CUDA", "_ORTROCM_VERBOSE"
LAUNCHED_PID = "_ORTROCM_RUN_PID"


def is_on(switch: str) -> bool:
    return os.environ.get(switch) == "1"


def as_cuda() -> bool:
    return is_on(AS_CUDA)


def patch_children(*switches: str) -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    search_path = os.environ.get("PYTHONPATH")
    others = [entry for entry in search_path.split(":") if entry != folder] if search_path else []
    os.environ["PYTHONPATH"] = ":".join([folder, *others])
    os.environ.update(dict.fromkeys(switches, "1"))
