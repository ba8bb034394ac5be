"""A failure of MIGraphX that the CPU does not share, and how to put it to the user."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from ortrocm.errors import OrtRocmError
from ortrocm.loading.failed_step import Step, failed_step, failure_reason
from ortrocm.loading.recipe import Recipe
from ortrocm.ort import private
from ortrocm.providers.options import without_settings
from ortrocm.text import printable

# The guard records the shortages that it sees. These are MIGraphX's words for those that it does
# not (allocate_gpu in src/targets/gpu/hip.cpp). Its std::bad_alloc is not among them: it gives that
# for a reduction whose axes are an input, with memory to spare.
_SHORTAGE = re.compile(r"Memory not available|allocation failed|out of memory", re.I)
_ACTIONS = {Step.COMPILE: "compile", Step.RUN: "run"}


class GpuFailure(Exception):
    """The session must leave the GPU. `answer` is the CPU's, if it has run the feed already."""

    def __init__(self, reason: str, answer: Any = None) -> None:
        super().__init__(reason)
        self.answer = answer


def migraphx_failure(error: BaseException) -> str | None:
    """What MIGraphX could not do, and its own reason. None if this error is not its fault."""
    action, said = _ACTIONS.get(failed_step(error)), failure_reason(error)  # type: ignore[arg-type]
    if not action or isinstance(error, OrtRocmError) or _SHORTAGE.search(said):
        return None
    why = f': "{printable(said.strip())}"' if said else ", and gave its reason on stderr"
    return f"MIGraphX cannot {action} this model{why}"


def provider_failure(error: BaseException) -> str | None:
    """The same for ONNX Runtime's own errors, with which the provider's faults are reported.

    Any mistake of the caller's gives such an error too, so only the CPU's success can blame it.
    """
    # By the exact class, since ortrocm's OutOfMemoryError derives from these too.
    is_plain = type(error) in (private.Fail, private.RuntimeException)
    if not is_plain or failed_step(error) is not None or _SHORTAGE.search(str(error)):
        return None
    return f'MIGraphX\'s provider fails on this model: "{printable(str(error).strip())}"'


def how_to_look(recipe: Recipe, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The command that finds the node at fault, on made-up inputs of these shapes."""
    source, device = recipe.source, recipe.account.device.index
    command = ["ortrocm", "verify", source.label if source.name else "MODEL.onnx"]
    command += [f"--shape={n}={'x'.join(map(str, s))}" for n, s in shapes.items() if s and all(s)]
    options = without_settings(recipe.providers[recipe.managed[0].name])
    command += [f"--option={name}={value}" for name, value in options.items()]
    command += [f"--device={device}"] * bool(device)
    first = "" if source.name else " save the model, and"
    return f"To find the node at fault,{first} run:\n  {printable(shlex.join(command))}"
