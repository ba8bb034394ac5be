"""The rules by which ROCr and then HIP choose among GPUs. Each numbers what is left from 0."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortrocm.hardware.topology import NO_UUID

_C_INTEGER = re.compile(r"([+-]?)(?:0X([0-9A-F]+)|(0[0-7]*)|([1-9][0-9]{0,40}))")


class Masks(NamedTuple):
    rocr: str | None = None
    hip: str | None = None
    cuda: str | None = None


@dataclass(frozen=True)
class Visibility:
    """Positions in the list of GPUs: those visible, in HIP's order, and why the others are not."""

    visible: list[int]
    hidden: dict[int, str]


class _RuntimeFails(Exception):
    pass


def apply_masks(uuids: Sequence[str], masks: Masks, *, hip_reads_uuids: bool = True) -> Visibility:
    """HIP reads UUIDs from ROCm 6.2 on."""
    left = list(range(len(uuids)))
    hidden: dict[int, str] = {}

    def keep(chosen: list[int], reason: str) -> list[int]:
        hidden.update((gpu, reason) for index, gpu in enumerate(left) if index not in chosen)
        return [left[index] for index in chosen]

    if masks.rocr is not None:
        reason = f"hidden by ROCR_VISIBLE_DEVICES={masks.rocr!r}"
        try:
            left = keep(_rocr_choice(masks.rocr, uuids), reason)
        except _RuntimeFails:
            left = keep([], f"{reason}, whose empty entry stops ROCm from starting")
    if variable := hip_variable(masks):
        name, mask = variable
        reason = f"hidden by {name}={mask!r}"
        if masks.rocr is not None:
            reason += f", which counts from 0 among the {len(left)} that ROCR_VISIBLE_DEVICES left"
        left = keep(_hip_choice(mask, [uuids[gpu] for gpu in left], hip_reads_uuids), reason)
    return Visibility(left, hidden)


def hip_variable(masks: Masks) -> tuple[str, str] | None:
    """The one of its two variables that HIP obeys. Two bare quote marks count as unset."""
    for name, mask in (("HIP_VISIBLE_DEVICES", masks.hip), ("CUDA_VISIBLE_DEVICES", masks.cuda)):
        if mask is not None and mask.strip(" ") != '""':
            return name, mask
    return None


def mask_for_only(index: int, masks: Masks) -> str:
    """The HIP_VISIBLE_DEVICES that leaves only the GPU which now has this index."""
    if variable := hip_variable(masks):
        return list(dict.fromkeys(_hip_tokens(variable[1])))[index]
    return str(index)


def _rocr_choice(mask: str, uuids: Sequence[str]) -> list[int]:
    chosen: list[int] = []
    tokens = mask.removesuffix(",").split(",") if mask else []
    for token in tokens[: len(uuids)]:
        token = token.strip(" \t\n\v\f\r").upper()
        if not token:
            raise _RuntimeFails
        index = _rocr_uuid(token, uuids) if token.startswith("G") else _c_int32(token)
        if index is None or not 0 <= index < len(uuids) or index in chosen:
            break
        chosen.append(index)
    return chosen


def _rocr_uuid(token: str, uuids: Sequence[str]) -> int | None:
    matches = [i for i, u in enumerate(uuids) if u != NO_UUID and u.upper().startswith(token)]
    return matches[0] if len(matches) == 1 and len(token) > len("GPU-") else None


def _c_int32(token: str) -> int | None:
    """What `(int32_t) strtol(token, &end, 0)` gives, if it takes the whole token."""
    match = _C_INTEGER.fullmatch(token)
    if not match:
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    value = int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)
    value = max(-(2**63), min(value, 2**63 - 1))
    return (value + 2**31) % 2**32 - 2**31


def _hip_tokens(mask: str) -> list[str]:
    """HIP drops enclosing quotes, and spaces only around those (removeQuotes, in flags.cpp)."""
    quoted = re.fullmatch(r' *"(.*)" *', mask, re.DOTALL)
    return (quoted[1] if quoted else mask).split(",")


def _hip_choice(mask: str, uuids: Sequence[str], reads_uuids: bool) -> list[int]:
    chosen: list[int] = []
    for token in _hip_tokens(mask):
        if reads_uuids and token.startswith("GPU-"):
            matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(token)]
        else:
            matches = [index for index in range(len(uuids)) if token == str(index)]
        if not matches:
            break
        if matches[0] not in chosen:
            chosen.append(matches[0])
    return chosen
