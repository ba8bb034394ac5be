"""The known faults: tests that may fail until the fault is mended. The list may only shrink."""

import os
from pathlib import Path

import pytest

# Each fault, and the ids of the fixed programs and the seeded searches that can meet it.
KNOWN_FAULTS = {
    "a reload takes overwritten weights for the old ones": [
        "file-overwritten-and-deleted",
        "weights-overwritten-and-deleted",
        "files-and-random",
    ],
    "a model whose file was touched cannot be unloaded": ["file-touched"],
    "the order of a feed's keys causes a reload": ["keys-in-another-order"],
    "a reload restarts a random sequence": [
        "unseeded-crowded-out",
        "seeded-failed-run",
        "seeded-key-like-an-error",
    ],
    "Python runs on another thread during a compile": [
        "finalizer-takes-lock",
        "log-handler-takes-lock",
        "locks-and-room",
    ],
    "the headroom refuses memory that is there": [
        "one-model-just-fits",
        "two-models-just-fit",
        "neighbour",
        "all-shortages",
    ],
    "kept programs fill the GPU": ["second-process"],
}


def pytest_collection_modifyitems(items):
    if "SIMULATED_HOST" in os.environ:  # The outer process judges a test that runs on a host.
        return
    for item in items:
        for fault, ids in KNOWN_FAULTS.items():
            if item.path.parent == Path(__file__).parent and item.name.endswith(
                tuple(f"[{name}]" for name in ids)
            ):
                item.add_marker(pytest.mark.xfail(reason=fault, strict=False))
