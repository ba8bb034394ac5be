"""Runs the user's model, and reads where ONNX Runtime put its nodes."""

import collections
import os
import re

from ortrocm.doctor import child, shell, symptoms, trial, wheels
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.providers.options import CPU
from ortrocm.text import printable

SECONDS = 900  # MIGraphX compiles for minutes
# For open axes after the first. Convolutions need room, and many networks halve theirs five times.
_LENGTHS = (64, 224, 1)

# ONNX Runtime's verbose log is the one account of placement that every release gives.
_PLACED = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]\s+(\w+) \(")
_NO_KERNEL = re.compile(r"kernel not found in registries for Op type: (\w+)")
_REFUSED = re.compile(r"=+ Unsupported nodes =+(.*?)\*+ Unsupported nodes \*+", re.DOTALL)
_HEAVY = re.compile(r"MatMul|Gemm|Conv(?!ert)|QLinear|Attention|LSTM|GRU|RNN|Einsum")

Counts = collections.Counter[str]


def check(model: str) -> tuple[dict[str, int] | None, list[Finding]]:
    """The model's nodes per provider, and what is wrong with it."""
    result = _call("run_model", model, _LENGTHS[0])
    nodes, on_cpu = _read_placement(result.output)
    on_cpu = on_cpu or Counts(result.facts.get("on_cpu", ()))  # no list is logged if all are there
    if result.failed and "graph" not in result.facts:
        return None, [_failure("Loading", model, result)]
    if not nodes:
        cause = f"ONNX Runtime logged no nodes for {printable(model)}, so their providers"
        return None, [Finding("model", ERROR, f"{cause} are unknown.", _bench(model, result))]
    findings = _placement(model, result, nodes, on_cpu)
    if result.failed and nodes.keys() != {CPU}:
        findings += _run_failure(model, result)
    return nodes, findings


def _call(function: str, model: str, *arguments: object) -> child.Result:
    return child.call(trial.TRIALS, function, os.path.abspath(model), *arguments, timeout=SECONDS)


def _run_failure(model: str, result: child.Result) -> list[Finding]:
    """The inputs are made up, so the GPU is blamed only for those that the CPU takes."""
    if not symptoms.harmed_gpu(result) and not result.error.startswith("OutOfMemoryError"):
        on_cpu = _call("find_length", model, _LENGTHS)
        length = on_cpu.facts.get("length")
        if length is None and on_cpu.facts.get("loaded"):
            cause = lines(
                f"Running {_named(model, result)} {result.problem}",
                "It fails on the CPU too, so the inputs that the doctor made up may not suit it. "
                "Whether it runs on the GPU is not known.",
            )
            fix = lines("# Put in shapes that it takes:", _bench(model, result))
            return [Finding("model", ERROR, cause, fix)]
        if length not in (None, _LENGTHS[0]):
            result = _call("run_model", model, length)
    return [_failure("Running", model, result)] if result.failed else []


def _named(model: str, result: child.Result) -> str:
    shapes = ", ".join(f"{name}={shape}" for name, shape in result.facts.get("shapes", {}).items())
    return printable(f"{model} with {shapes}" if shapes else model)


def _failure(verb: str, model: str, result: child.Result) -> Finding:
    cause = f"{verb} {_named(model, result)} {result.problem}"
    again = f"ortrocm doctor --model {_path(model)}"
    if known := symptoms.recognise(result.evidence):
        return Finding("model", ERROR, lines(cause, known[0].cause), known[1])
    if re.search(r"MIGraphX Error|Failed to call function", result.evidence):
        cause = lines(cause, "MIGraphX compiles small models here, but not this one.")
        advice = "# Change what that line names, or export with fixed shapes, float32 or float16."
    elif re.search(r"IR version|[Oo]pset|NOT_IMPLEMENTED|not a registered", result.error):
        advice = "# Export it with an IR version, opset and operators that this release knows."
    elif re.search(r"INVALID_(PROTOBUF|GRAPH)|NO_SUCHFILE|[Ee]xternal|file_size", result.error):
        advice = "# Fetch or export the model again, with any external weights beside it."
    else:
        fix = lines("# See what HIP says:", f"AMD_LOG_LEVEL=3 {_bench(model, result)}")
        return Finding("model", ERROR, lines(cause, wheels.mismatch(), trial.unknown(result)), fix)
    return Finding("model", ERROR, cause, lines(f"{advice} Then:", again))


def _placement(
    model: str, result: child.Result, nodes: dict[str, int], on_cpu: Counts
) -> list[Finding]:
    cpu, total = nodes.get(CPU, 0), sum(nodes.values())
    # A few nodes of shape arithmetic are put on the CPU on purpose. MIGraphX fuses all that it
    # takes into a few nodes, so there the counts cannot be compared.
    fuses = bool(re.search("MIGraphX|AMDGPU", result.facts.get("provider", "")))
    mostly = 2 * cpu > total and not fuses
    if not cpu or not (cpu == total or mostly or any(map(_HEAVY.search, on_cpu))):
        return []
    cause = f"The provider is active, but {cpu} of the model's {total} nodes run on the CPU"
    cause += f": {_listed(on_cpu)}." if on_cpu else "."
    if not fuses:
        lacking = ", ".join(dict.fromkeys(_NO_KERNEL.findall(result.output))) or "some of them"
        cause += f"\nIt has no kernels for {lacking}, with those types or that opset."
    elif refused := _refused(model, result, on_cpu):
        cause += f"\nMIGraphX refuses {_listed(refused)}."
        if on_cpu.keys() - refused.keys():
            cause += " It then leaves nodes that it could run, too."
    else:
        cause += "\nMIGraphX does not say which of them it refuses."
    fix = lines(
        "# Export the model without those operators, with float32 or float16 weights, and with an",
        "# opset that this release of ONNX Runtime knows. Then:",
        f"ortrocm doctor --model {_path(model)}",
    )
    return [Finding("model", ERROR if cpu == total else WARNING, cause, fix)]


def _refused(model: str, result: child.Result, on_cpu: Counts) -> Counts:
    """The built-in provider logs them on request. The plugin goes by MIGraphX's own list."""
    known = result.facts.get("operators") or on_cpu
    lacking = {name: count for name, count in on_cpu.items() if name not in known}
    # That request also writes the model to a file named after its graph, which must not be a path.
    if "/" in result.facts["graph"] or wheels.providers() == [wheels.plugin()]:
        return Counts(lacking)
    log = _call("log_refusals", model).output
    return Counts(re.findall(r"\] (\w+)$", "".join(_REFUSED.findall(log)), re.MULTILINE) or lacking)


def _read_placement(log: str) -> tuple[dict[str, int], Counts]:
    nodes: dict[str, int] = {}
    on_cpu = Counts()
    provider = None
    for line in log.splitlines():
        if placed := _PLACED.search(line):
            provider = placed[1]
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


def _path(model: str) -> str:
    return shell.quote(f"./{model}" if model.startswith("-") else model)


def _bench(model: str, result: child.Result) -> str:
    shapes = result.facts.get("shapes", {}).items()
    given = (f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes if shape)
    return " ".join(["ortrocm bench", _path(model), *(f"--shape {shell.quote(s)}" for s in given)])
