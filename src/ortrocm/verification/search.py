"""Finds the first node at which a model goes wrong on the GPU, and the least that still does.

Each try is a compile, which may take minutes, so both searches are bisections.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortrocm.verification.cases import Case
from ortrocm.verification.sensitivity import Mark, trace

Fails = Callable[[Case], bool]
RunOnCpu = Callable[[Case], Mapping[str, Any] | None]  # None if the CPU gives no answer.


def most_tries(case: Case) -> int:
    """How many cases either search may try."""
    return math.ceil(math.log2(max(len(case.steps), 1))) + 1


def first_fault(case: Case, fails: Fails) -> tuple[int | None, Case]:
    """The node with which the beginning of a failing model starts to fail, and that beginning."""
    if not (steps := case.steps):
        return None, case

    def beginning(last: int) -> Case:
        return case.cut(case.passed_on(steps[: last + 1])) if last < len(steps) - 1 else case

    last = bisect.bisect_left(range(len(steps) - 1), True, key=lambda n: fails(beginning(n)))
    return steps[last], beginning(last)


def smallest(case: Case, fails: Fails, run_on_cpu: RunOnCpu) -> Case:
    """Cuts nodes off the front of a failing case, whose last step is at fault, while it fails.

    The CPU supplies the values that those nodes would have made. One node is mostly enough, but a
    fault may also lie in how several are fused.
    """
    steps, found = case.steps, case
    outputs = case.passed_on(steps[-1:])

    def ending_fails(first: int) -> bool:
        nonlocal found
        values = _values_before(case, steps[:first], run_on_cpu)
        if values is None or not fails(ending := case.cut(outputs, *values)):
            return False
        found = ending
        return True

    if steps and not ending_fails(len(steps) - 1):
        bisect.bisect_left(range(len(steps) - 1), True, key=lambda n: not ending_fails(n))
    return found


def past_jumps(case: Case, run_on_cpu: RunOnCpu) -> Case | None:
    """The same model, with each discontinuous operator given the very input that it has on the CPU.

    Rounding then cannot send it another way, and the GPU's own input to it is compared instead.
    """
    nodes, sensitivity = case.graph.nodes, trace(case.graph)
    made = {name for index in case.steps for name in nodes[index].outputs if name}
    inputs = dict.fromkeys(name for index in sensitivity.jumps for name in nodes[index].inputs)
    rounded = [name for name in inputs if name in made and Mark.ROUNDING in sensitivity.marks[name]]
    if not rounded or (values := _tensors(case, rounded, run_on_cpu)) is None:
        return None
    return case.with_inputs_fed(sensitivity.jumps, values)


def _values_before(
    case: Case, steps: Sequence[int], run_on_cpu: RunOnCpu
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """What these steps pass on: the values that depend on the feed's, and the others.

    The others come from shapes alone. MIGraphX needs them as constants, as it does axes and sizes.
    """
    if (values := _tensors(case, case.passed_on(steps), run_on_cpu)) is None:
        return None
    marks = trace(case.graph).marks
    fed = {name: value for name, value in values.items() if marks[name] & (Mark.DATA | Mark.JUMP)}
    return fed, {name: value for name, value in values.items() if name not in fed}


def _tensors(case: Case, names: Sequence[str], run_on_cpu: RunOnCpu) -> dict[str, Any] | None:
    values = run_on_cpu(case.cut(names)) if names else {}
    if values is None or not all(isinstance(value, np.ndarray) for value in values.values()):
        return None
    return dict(values)
