"""Tries real sessions, and reads where ONNX Runtime puts a model's nodes."""

import collections
import re
import shlex
from dataclasses import dataclass

from ortrocm.doctor import child, wheels
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.hardware.device import Device
from ortrocm.providers.options import CPU

SESSION_SECONDS = 120
MODEL_SECONDS = 900  # MIGraphX compiles for minutes

_RUNTIME = "ortrocm.session.doctor_trials"
# ONNX Runtime's verbose log is the one account of placement that every release gives.
_PLACED = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]\s+(\w+) \(")
_HEAVY = re.compile(r"MatMul|Gemm|Conv(?!ert)|QLinear|Attention|LSTM|GRU|RNN|Einsum")


@dataclass(frozen=True)
class Session:
    onnxruntime: str
    provider: str
    device: Device | None  # None if it is not AMD's


@dataclass(frozen=True)
class Failure:
    finding: Finding
    abnormal: bool  # a crash or a hang, which no other finding accounts for


def try_session() -> Session | Failure:
    result = child.call(_RUNTIME, "run_small_models", timeout=SESSION_SECONDS)
    if result.value:
        version, provider, device = result.value
        return Session(version, provider, device and Device(**device))
    cause = f"A trial session {result.problem}"
    if setting := re.match(r"(?:Value|NoDevice)Error: (ORTROCM_\w+)", result.error or ""):
        fix = f"unset {setting[1]}"
    elif (result.error or "").startswith("OutOfMemoryError"):
        fix = lines("# See what holds the memory:", "ortrocm devices")
    else:
        fix = lines(
            wheels.replacement(),
            "# If it still fails, see what HIP and the driver say:",
            "AMD_LOG_LEVEL=3 ortrocm bench",
            "sudo dmesg | grep -i amdgpu",
        )
    return Failure(Finding("session", ERROR, cause, fix), abnormal=bool(result.death))


def try_model(model: str) -> tuple[dict[str, int] | None, list[Finding]]:
    """The model's nodes per provider, and what is wrong with that."""
    result = child.call(_RUNTIME, "log_placement", model, timeout=MODEL_SECONDS)
    again = f"ortrocm doctor --model {shlex.quote(model)}"
    if result.error or result.death:
        fix = lines(_loading_advice(result.error or ""), again)
        return None, [Finding("model", ERROR, f"Loading {model} {result.problem}", fix)]

    nodes, on_cpu = _read_placement(result.output)
    if not nodes:
        cause = f"ONNX Runtime logged no nodes for {model}, so their providers are unknown."
        return None, [Finding("model", ERROR, cause, lines(_loading_advice(""), again))]
    cpu, total = nodes.get(CPU, 0), sum(nodes.values())
    # A few nodes of shape arithmetic are put on the CPU on purpose. MIGraphX fuses all that it
    # takes into a few nodes, so there the counts cannot be compared.
    mostly = 2 * cpu > total and not any("MIGraphX" in provider for provider in nodes)
    if not cpu or not (cpu == total or mostly or any(map(_HEAVY.search, on_cpu))):
        return nodes, []
    operators = ", ".join(f"{name} ({count})" for name, count in on_cpu.most_common())
    cause = (
        f"The provider is active, but {cpu} of the model's {total} nodes run on the CPU"
        + (f": {operators}." if operators else ".")
        + " It has no kernels for those operators, their types or their opset."
    )
    fix = lines(
        "# Export the model with float32 or float16 weights, not quantised ones, and an opset that",
        "# this release of ONNX Runtime knows. Then:",
        again,
    )
    return nodes, [Finding("model", ERROR if cpu == total else WARNING, cause, fix)]


def _loading_advice(error: str) -> str:
    if error.startswith("OutOfMemoryError"):
        return lines("# Free some GPU memory, or lift the limit:", "unset ORTROCM_MEMORY_LIMIT")
    if re.search(r"IR version|[Oo]pset|NOT_IMPLEMENTED", error):
        return "# Export the model with an IR version and opset that this ONNX Runtime knows. Then:"
    return "# Fetch or export the model again, with any external weights beside it. Then:"


def _read_placement(log: str) -> tuple[dict[str, int], collections.Counter[str]]:
    nodes: dict[str, int] = {}
    on_cpu: collections.Counter[str] = collections.Counter()
    provider = None
    for line in log.splitlines():
        if placed := _PLACED.search(line):
            provider = placed[1]
            nodes[provider] = int(placed[2])
        elif provider and (node := _NODE.search(line)):
            if node[1].startswith("Memcpy"):  # added for the CPU's nodes, and not the model's own
                nodes[provider] -= 1
            elif provider == CPU:
                on_cpu[node[1]] += 1
    return nodes, on_cpu
