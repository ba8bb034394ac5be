"""Tries small sessions, and explains a failure from what the process left behind."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ortrocm.doctor import child, experiments, linkage, packages, shell, symptoms, wheels, wsl
from ortrocm.doctor.experiments import Remedy
from ortrocm.doctor.finding import ERROR, Finding, Session, lines
from ortrocm.hardware import libraries
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import survey
from ortrocm.hardware.topology import read_topology
from ortrocm.sharing.placement import preferred
from ortrocm.text import printable

SESSION_SECONDS = 120
TRIALS = "ortrocm.doctor.sessions"

_OURS = "The fault is in ortrocm's own {}. Please report it, with this output."


def run(changes: shell.Changes | None = None) -> child.Result:
    return child.call(TRIALS, "run_small_models", timeout=SESSION_SECONDS, changes=changes)


def device_of(result: child.Result) -> Device | None:
    return Device(**fields) if (fields := result.facts.get("device")) else None


def session_of(result: child.Result) -> Session | None:
    if result.failed:
        return None
    return Session(result.facts["onnxruntime"], result.facts["provider"], device_of(result))


def imported(result: child.Result) -> bool:
    return "onnxruntime" in result.facts


def explain(result: child.Result) -> Finding:
    """A change that is seen to work goes before a known symptom, and that before a suspicion."""
    subject = "A trial session" if imported(result) else "Importing ONNX Runtime"
    check = "session" if imported(result) else "installation"
    seen = f"{subject} {result.problem}"
    if setting := re.match(r"(?:Value|NoDevice|Provider)Error: (ORTROCM_\w+)", result.error):
        return Finding(check, ERROR, seen, f"unset {setting[1]}")

    blamed = _blamed(result)
    known = symptoms.recognise(result.evidence)
    if not symptoms.harmed_gpu(result) and (
        not known or known[0].check in ("libraries", "kernels")
    ):
        passes = _Retrial((lambda again: not again.failed) if imported(result) else imported)
        if remedy := experiments.first_that_works(_remedies(result, blamed, passes), passes):
            if passes({}):  # so the change proved nothing
                cause = lines(seen, "It passed when it was tried again.", unknown(result))
                return Finding(check, ERROR, cause, _next_steps(result))
            cause = lines(seen, remedy.cause)
            return Finding("libraries" if blamed else check, ERROR, cause, remedy.fix)
        seen = lines(seen, passes.harm)
    if wsl.lists_no_gpu(result):
        return Finding("access", ERROR, seen, wsl.NO_GPU_FIX)
    if known:
        symptom, fix = known
        return Finding(symptom.check, ERROR, lines(seen, symptom.cause), fix)
    taken = lines(*(printable(f"The loader takes {path}.") for path in blamed))
    if mismatch := wheels.mismatch():
        return Finding(check, ERROR, lines(seen, taken, mismatch), wheels.replacement())
    if blamed:
        return Finding("libraries", ERROR, lines(seen, taken), _renew(blamed))
    return Finding(check, ERROR, lines(seen, unknown(result)), _next_steps(result))


def unknown(result: child.Result) -> str:
    copies = [path for path in result.libraries if packages.amd_name(os.path.basename(path))]
    rows = [f"  {printable(path)}" for path in copies]
    return lines("The doctor does not know why." + " It had loaded:" * bool(rows), *rows)


@dataclass
class _Retrial:
    """Whether the trial succeeds after a change. Once one has harmed the GPU, no more are run."""

    succeeded: Callable[[child.Result], bool]
    harm: str = ""

    def __call__(self, changes: shell.Changes) -> bool:
        if self.harm:
            return False
        result = run(changes)
        if symptoms.harmed_gpu(result):
            change = "; ".join(shell.exports(changes).splitlines()) or "no change"
            self.harm = f"The doctor stopped trying changes: after `{change}` it {result.problem}"
            return False
        return self.succeeded(result)


def _taken(result: child.Result) -> list[str]:
    """A provider that fails to load leaves none of its libraries mapped, so they are worked out."""
    mapped = {os.path.basename(path).partition(".so")[0] for path in result.libraries}
    found = linkage.needs(wheels.providers()).found if imported(result) else {}
    unmapped = (str(path) for name, path in found.items() if name.partition(".so")[0] not in mapped)
    return [*unmapped, *result.libraries]


def _blamed(result: child.Result) -> list[str]:
    """The libraries that the loader rejects, or that lack a function with their own prefix."""
    rejected = experiments.blamed_copies(result.evidence)
    match = re.search(r"undefined symbol: (?:_ZNK?\d+)?([a-z]+)", result.evidence)
    if rejected or not match:
        return rejected
    stem = {"hip": "amdhip64", "rsmi": "rocm_smi64", "hsa": "hsa-runtime64"}.get(match[1], match[1])
    return [p for p in _taken(result) if re.match(rf"lib{stem}[._]", os.path.basename(p).lower())]


def _remedies(
    result: child.Result, blamed: list[str], passes: experiments.Passes
) -> Iterator[Remedy]:
    searched = [f for p in wheels.providers() for f in libraries.read_linkage(p).folders]
    if wsl.lists_no_gpu(result):
        yield from wsl.remedies()
    if blamed:
        yield from experiments.with_other_copies(blamed, searched)
    yield from experiments.without_variables(passes)
    if blamed:
        return
    yield from experiments.with_other_copies(_taken(result), searched)
    if imported(result):
        yield from _other_gpus(device_of(result))
        yield from _without_ortrocms_parts()


def _other_gpus(failing: Device | None) -> Iterator[Remedy]:
    # On WSL2 a survey would start HIP in this process.
    devices = [gpu.device for gpu in preferred(survey().gpus)] if read_topology().nodes else []
    for device in devices:
        if device != (failing or devices[0]):
            yield Remedy(f"It passes on {device}.", {"ORTROCM_DEVICE": str(device.index)})


def _without_ortrocms_parts() -> Iterator[Remedy]:
    yield Remedy(_OURS.format("allocator"), {"ORTROCM_ALLOCATOR": "onnxruntime"})
    yield Remedy(_OURS.format("guard"), {"ORTROCM_GUARD": "0"})


def _renew(copies: list[str]) -> str:
    wanted = wheels.built_for()
    release = f"ROCm {wanted[0]}.{wanted[1]}" if wanted else "the release that the provider needs"
    names = ", ".join(printable(os.path.basename(path)) for path in copies)
    return f"# No other copy here works. Install {names} again, from {release}."


def _next_steps(result: child.Result) -> str:
    if not imported(result):
        return lines(
            "# See the whole of the failure:",
            f"{shell.quote(sys.executable)} -X faulthandler -c 'import onnxruntime'",
        )
    return lines(
        "# See what HIP and the driver say:",
        "AMD_LOG_LEVEL=3 ortrocm bench",
        shell.as_root("dmesg | grep -i amdgpu"),
    )
