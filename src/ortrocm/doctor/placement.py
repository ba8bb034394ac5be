"""Reads where ONNX Runtime put a model's nodes, and explains those that stay on the CPU."""

import collections
import re
from collections.abc import Callable

from ortrocm.doctor import child, shell, wheels
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.providers.options import CPU

# ONNX Runtime's verbose log is the one account of placement that every release gives.
_PLACED = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]\s+(\w+) \(")
_NO_KERNEL = re.compile(r"kernel not found in registries for Op type: (\w+)")
_REFUSED = re.compile(r"=+ Unsupported nodes =+(.*?)\*+ Unsupported nodes \*+", re.DOTALL)
_HEAVY = re.compile(r"MatMul|Gemm|Conv(?!ert)|QLinear|Attention|LSTM|GRU|RNN|Einsum")

Counts = collections.Counter[str]


def is_migraphx(provider: str) -> bool:
    """AMD's plugin has whichever name it was registered under, by custom one of these."""
    return bool(re.search("MIGraphX|AMDGPU", provider))


def nodes_per_provider(result: child.Result) -> dict[str, int]:
    return _read(result.output)[0]


def check(model: str, result: child.Result, log_refusals: Callable[[], str]) -> list[Finding]:
    nodes, on_cpu = _read(result.output)
    on_cpu = on_cpu or Counts(result.facts.get("on_cpu", ()))  # no list is logged if all are there
    cpu, total = nodes.get(CPU, 0), sum(nodes.values())
    # A few nodes of shape arithmetic are put on the CPU on purpose. MIGraphX fuses all that it
    # takes into a few nodes, so there the counts cannot be compared.
    fuses = is_migraphx(result.facts.get("provider", ""))
    mostly = 2 * cpu > total and not fuses
    if not cpu or not (cpu == total or mostly or any(map(_HEAVY.search, on_cpu))):
        return []
    cause = f"The provider is active, but {cpu} of the model's {total} nodes run on the CPU"
    cause += f": {_listed(on_cpu)}." if on_cpu else "."
    if not fuses:
        lacking = ", ".join(dict.fromkeys(_NO_KERNEL.findall(result.output))) or "some of them"
        cause += f"\nIt has no kernels for {lacking}, with those types or that opset."
    elif refused := _refused(result, on_cpu, log_refusals):
        cause += f"\nMIGraphX refuses {_listed(refused)}."
        if on_cpu.keys() - refused.keys():
            cause += " It then leaves nodes that it could run, too."
    else:
        cause += "\nMIGraphX does not say which of them it refuses."
    fix = lines(
        "# Export the model without those operators, with float32 or float16 weights, and with an",
        "# opset that this release of ONNX Runtime knows. Then:",
        f"ortrocm doctor --model {shell.path(model)}",
    )
    return [Finding("model", ERROR if cpu == total else WARNING, cause, fix)]


def _refused(result: child.Result, on_cpu: Counts, log_refusals: Callable[[], str]) -> Counts:
    """The built-in provider logs them on request. The plugin goes by MIGraphX's own list."""
    known = result.facts.get("operators") or on_cpu
    lacking = {name: count for name, count in on_cpu.items() if name not in known}
    # That request also writes the model to a file named after its graph, which must not be a path.
    if "/" in result.facts["graph"] or wheels.providers() == [wheels.plugin()]:
        return Counts(lacking)
    log = log_refusals()
    return Counts(re.findall(r"\] (\w+)$", "".join(_REFUSED.findall(log)), re.MULTILINE) or lacking)


def _read(log: str) -> tuple[dict[str, int], Counts]:
    nodes: dict[str, int] = {}
    on_cpu = Counts()
    provider = None
    for line in log.splitlines():
        if placed := _PLACED.search(line):
            provider = placed[1]
            if provider == CPU and nodes and "All nodes placed" in line:
                break  # This is another session, which a failure has had made on the CPU.
            nodes[provider] = int(placed[2])
            if provider == CPU:  # a session that runs short of memory loads its model again
                on_cpu.clear()
        elif provider and (node := _NODE.search(line)):
            if node[1].startswith("Memcpy"):  # added for the CPU's nodes, and not the model's own
                nodes[provider] -= 1
            elif provider == CPU:
                on_cpu[node[1]] += 1
    return nodes, on_cpu


def _listed(operators: Counts) -> str:
    return ", ".join(f"{name} ({count})" for name, count in operators.most_common())
