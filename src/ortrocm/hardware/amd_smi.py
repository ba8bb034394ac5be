"""Reads memory through AMD's amdsmi package."""

import concurrent.futures
import ctypes
import functools
import importlib.util
import threading
from pathlib import Path
from typing import Any

from ortrocm._native import Failure
from ortrocm.hardware import libraries, sysfs

_PATIENCE = 1.5  # seconds; it embeds rocm_smi, and with it the lock that can be held for ever
_BUNDLED = "libamd_smi_python.so"
_PARTITION_BITS = 0xFFFF0000

_stuck: threading.Thread | None = None


def read_memory(pci_id: int, gtt: bool) -> tuple[int, int]:
    """Free and total bytes."""
    global _stuck
    if libraries.loaded(libraries.ROCM_SMI) or (
        libraries.provider_needs(libraries.ROCM_SMI) and not libraries.loaded(libraries.AMD_SMI)
    ):
        raise Failure("it clashes with rocm_smi, which this process or its ONNX Runtime uses")
    amdsmi = _import()
    answer: concurrent.futures.Future[tuple[int, int]] = concurrent.futures.Future()

    def ask() -> None:
        try:
            answer.set_result(_ask(amdsmi, pci_id, gtt))
        except Exception as error:
            answer.set_exception(Failure(" ".join(str(error).split())))

    if not (_stuck and _stuck.is_alive()):
        thread = threading.Thread(target=ask, name="ortrocm-amdsmi", daemon=True)
        thread.start()
        thread.join(_PATIENCE)
        if answer.done():
            return answer.result()
        _stuck = thread
    raise Failure(f"no answer in {_PATIENCE} s; a stopped process may hold its lock in /dev/shm")


@functools.cache
def _import() -> Any:
    spec = importlib.util.find_spec("amdsmi")
    if not spec or not spec.origin:
        raise Failure("the amdsmi package is not installed")
    package = Path(spec.origin).parent
    # Releases that know of a bundled library choose among several names, and import in silence.
    if _BUNDLED not in sysfs.optional_text(f"{package}/amdsmi_wrapper.py"):
        _load_library(package)
    try:
        import amdsmi
    except Exception as error:  # a library older than the package gives AttributeError
        raise Failure(f"cannot import amdsmi: {error!r}") from error
    return amdsmi


def _load_library(package: Path) -> None:
    """Without its library, amdsmi 7.0 prints on stdout as it is imported, so look first."""
    *configured, default = libraries.rocm_folders()
    messages = []
    for folder in (*configured, "", str(package), default):
        try:
            ctypes.CDLL(str(Path(folder, f"{libraries.AMD_SMI}.so")))
            return
        except OSError as error:
            messages.append(str(error))
    raise Failure(f"cannot load the library: {'; '.join(messages)}")


def _ask(amdsmi: Any, pci_id: int, gtt: bool) -> tuple[int, int]:
    # Shutting down would end every user's session, so it is started when needed and left running.
    try:
        handles = amdsmi.amdsmi_get_processor_handles()
    except amdsmi.AmdSmiException:
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    matches = [h for h in handles if amdsmi.amdsmi_get_gpu_bdf_id(h) & ~_PARTITION_BITS == pci_id]
    if len(matches) != 1:
        raise Failure(f"{len(matches)} of its {len(handles)} devices have this GPU's PCI address")
    pool = amdsmi.AmdSmiMemoryType.GTT if gtt else amdsmi.AmdSmiMemoryType.VRAM
    total = amdsmi.amdsmi_get_gpu_memory_total(matches[0], pool)
    used = amdsmi.amdsmi_get_gpu_memory_usage(matches[0], pool)
    if not used <= total < 2**60 or total == 0:
        raise Failure(f"impossible answer: {used} bytes used of {total}")
    return total - used, total
