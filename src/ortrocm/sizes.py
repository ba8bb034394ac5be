"""Reads memory limits as people write them, and writes sizes as people read them."""

import numbers
import re
from dataclasses import dataclass
from fractions import Fraction

MIB = 2**20
GIB = 2**30

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS[f"{_letter}b"] = 1000**_power
    _UNITS.update(dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power))
_WORDS = {
    "byte": "b",
    "percent": "%",
    "meg": "m",
    "gig": "g",
    **{f"{prefix}byte": f"{prefix[0]}b" for prefix in ("kilo", "mega", "giga", "tera")},
    **{f"{prefix}byte": f"{prefix[0]}ib" for prefix in ("kibi", "mebi", "gibi", "tebi")},
}
_QUOTES = ("''", '""', "\u2018\u2019", "\u201c\u201d")

_QUANTITY = re.compile(r"\+?((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*(%|[a-z]*)", re.ASCII)
_LONGEST = 400  # characters, which is enough for any float that is written out
_SPELLINGS = 'Write it like "6GiB", "512MB", "50%", 0.5, "auto" or "none".'


@dataclass(frozen=True)
class Limit:
    """A limit as it was asked for. With no size, share or `unlimited`, it is "auto"."""

    setting: str
    size: int | None = None
    share: Fraction | None = None
    unlimited: bool = False

    @property
    def explicit(self) -> bool:
        return self.size is not None or self.share is not None

    def bytes_of(self, total: int | None) -> int | None:
        """The explicit limit on a GPU of `total` bytes; None if there is none, or no telling."""
        if self.share is None or total is None:
            return self.size
        size = int(total * self.share)
        if size < MIB:
            raise ValueError(
                f"{self.setting} is {format_share(self.share)} of {format_size(total)}, "
                f"which is under 1 MiB. {_SPELLINGS}"
            )
        return size


def parse_limit(value: object, setting: str) -> Limit:
    """`setting` names where the value came from, for errors and for the plan."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{setting} must be a number or a string, not {value!r}. {_SPELLINGS}")

    def refuse(reason: str) -> ValueError:
        return ValueError(f"{setting}={value!r} {reason}. {_SPELLINGS}")

    text = " ".join(unquoted(str(value)).lower().split())
    if len(text) > _LONGEST:
        raise ValueError(f"{setting} has {len(text)} characters, which is no size. {_SPELLINGS}")
    if text in ("auto", "none"):
        return Limit(setting, unlimited=text == "none")
    if "," in text:
        raise refuse("has a comma, which could mark decimals or thousands")
    if text.startswith("-"):
        raise refuse("is negative")
    match = _QUANTITY.fullmatch(re.sub(r"(?<=\d)_(?=\d)", "", text))
    if not match or (unit := _WORDS.get(match[2].removesuffix("s"), match[2])) not in (
        *_UNITS,
        "%",
    ):
        raise refuse("is not a memory size")

    number = Fraction(match[1])
    if unit == "%" or (not unit and not match[1].isdigit() and number <= 1):
        share = number / 100 if unit else number
        if not 0 < share <= 1:
            raise refuse("must be above 0% and at most 100%")
        return Limit(setting, share=share)
    size = int(number * _UNITS[unit])
    if size < MIB:
        raise refuse(f"is {size} bytes, which is under 1 MiB")
    return Limit(setting, size=min(size, 2**63))


def unquoted(text: str) -> str:
    """Docker's env files and Compose lists pass quotes on as part of the value."""
    text = text.removeprefix("\N{BYTE ORDER MARK}").strip()
    if len(text) >= 2 and text[0] + text[-1] in _QUOTES:
        return text[1:-1].strip()
    return text


def format_size(size: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{size} B"


def format_share(share: Fraction) -> str:
    return f"{float(share) * 100:g}%"
