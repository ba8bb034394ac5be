"""The precision to which MIGraphX is asked to convert a model."""

import os
from collections.abc import Mapping

from ortrocm.providers.options import is_on

_SWITCHES = {"int8": "int8", "fp8": "int8", "bf16": "bf16", "fp16": "fp16"}  # The coarsest first.


def coarsest_precision(options: Mapping[str, str]) -> str:
    """Of all that an option or a variable turns on, in either provider's spelling."""
    for switch, precision in _SWITCHES.items():
        given = [options.get(f"{prefix}{switch}_enable") for prefix in ("", "migraphx_")]
        if any(map(is_on, [*given, os.environ.get(f"ORT_MIGRAPHX_{switch.upper()}_ENABLE")])):
            return precision
    return "fp32"
