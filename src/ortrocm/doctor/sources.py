"""Compares what each source says of a GPU's memory."""

import os
from collections.abc import Iterator
from typing import Any

from ortrocm import settings
from ortrocm.doctor import child, packages, shell
from ortrocm.doctor.finding import WARNING, Finding, lines
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.discovery import survey
from ortrocm.hardware.memory import Reading, raw_readings
from ortrocm.sizes import format_size

SECONDS = 60
_TOLERANCE = 0.1  # of the total; a desktop and the driver's reserves stay below it


def check() -> list[Finding]:
    result = child.call(__name__, "compare", timeout=SECONDS)
    if not result.failed:
        return [Finding("memory", WARNING, *problem) for problem in result.facts["problems"]]
    fix = lines("# See what the driver says:", shell.as_root("dmesg | grep -i amdgpu"))
    return [Finding("memory", WARNING, f"Reading the GPUs' memory {result.problem}", fix)]


def _driver_fix() -> str:
    """AMD publishes its driver for some distributions. On the others it comes with the kernel."""
    rebuild = {"debian": "update-initramfs -u", "ubuntu": "update-initramfs -u"}
    rebuild |= {"rhel": "dracut -f", "suse": "dracut -f"}
    if not (command := rebuild.get(packages.distribution())):
        return "# On the host: update the kernel, which has the amdgpu driver, and reboot."
    return lines(
        "# On the host: install this ROCm release's driver in place of the kernel's, and reboot.",
        f"sudo amdgpu-install --usecase=dkms && sudo {command}",
    )


def compare() -> Iterator[dict[str, Any]]:
    """Runs in the child."""
    yield {"problems": _problems()}


def _problems() -> list[tuple[str, str]]:
    libraries.load_providers_hip()
    problems: dict[tuple[str, str], list[str]] = {}
    for gpu in survey().gpus:
        readings = raw_readings(gpu)
        if not hip.listed():
            return []  # with no HIP at all, other findings say why
        if problem := _problem(readings):
            rows = [f"    {source:9}{_text(reading)}" for source, reading in readings.items()]
            problems.setdefault(problem, []).extend([f"  {gpu.device}", *rows])
    return [(lines(cause, *rows), fix) for (cause, fix), rows in problems.items()]


def _problem(readings: dict[str, Reading]) -> tuple[str, str] | None:
    figures = {source: r for source, r in readings.items() if not isinstance(r, str)}
    if not figures:
        cause = "No source can read the memory, so only a memory_limit in bytes applies."
        return cause, _driver_fix()
    for variable in ("GPU_MAX_HEAP_SIZE", "HIP_HIDDEN_FREE_MEM"):
        if variable in os.environ and ("hip" not in figures or _disagree(figures)):
            cause = f"{variable} changes what hipMemGetInfo says."
            return f"{cause} {_covered(figures)}", f"unset {variable}"
    if "hip" not in figures:
        cause = (
            "hipMemGetInfo fails, likely because the host's amdgpu driver is older than this ROCm."
        )
        return f"{cause} {_covered(figures)}", _driver_fix()
    if not _disagree(figures):
        return None
    if figures["hip"][0] > min(free for free, _ in figures.values()):
        cause = "The sources disagree, likely over graphics memory, which HIP does not count."
        fix = lines("# See which programs use the GPU:", "sudo fuser -v /dev/dri/*")
        return f"{cause} {_covered(figures)}", fix
    cause = "The sources disagree, likely because the driver and ROCm are different releases."
    return f"{cause} {_covered(figures)}", _driver_fix()


def _disagree(figures: dict[str, tuple[int, int]]) -> bool:
    frees, totals = zip(*figures.values(), strict=True)
    return any(max(each) - min(each) > _TOLERANCE * max(totals) for each in (frees, totals))


def _covered(figures: dict[str, tuple[int, int]]) -> str:
    if "hip" in figures and figures["hip"][0] == min(free for free, _ in figures.values()):
        return "Sessions get HIP's figure, which is the lowest; ORTROCM_MEMORY_LIMIT=none lifts it."
    if "hip" in figures:
        return "ortrocm covers it: it takes the lower of HIP's figure and the kernel's."
    text = f"ortrocm covers it: it reads {next(iter(figures))}"
    try:
        guarded = settings.guard_enabled()
    except ValueError:
        guarded = False
    if guarded:
        return f"{text}, and gives the provider and its libraries a true figure too."
    return f"{text}. MIGraphX and MIOpen are covered only with ORTROCM_GUARD unset."


def _text(reading: Reading) -> str:
    if isinstance(reading, str):
        return reading.splitlines()[0]
    return f"{format_size(reading[0])} free of {format_size(reading[1])}"
