"""The precision to which MIGraphX is asked to convert a model."""

import os
from collections.abc import Iterator, Mapping

from ortrocm.providers.options import is_on

_SWITCHES = {"int8": "int8", "fp8": "int8", "bf16": "bf16", "fp16": "fp16"}  # The coarsest first.


def coarsest_precision(options: Mapping[str, str]) -> str:
    return next((_SWITCHES[switch] for switch in _turned_on(options)), "fp32")


def describe(options: Mapping[str, str]) -> str:
    return " and ".join(_turned_on(options)) or "the model's own"


def _turned_on(options: Mapping[str, str]) -> Iterator[str]:
    """Both providers let a variable beat an option, and the plugin takes either spelling."""
    for switch in _SWITCHES:
        variable = os.environ.get(f"ORT_MIGRAPHX_{switch.upper()}_ENABLE")
        given = [options.get(f"{prefix}{switch}_enable") for prefix in ("", "migraphx_")]
        if any(map(is_on, [variable] if variable else given)):
            yield switch
