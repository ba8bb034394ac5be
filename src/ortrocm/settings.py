"""Reads every setting: from the keyword, else the provider option, else the environment."""

import datetime
import logging
import math
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from ortrocm import ray_worker, variables
from ortrocm.sizes import Limit, parse_limit, unquoted

log = logging.getLogger(__name__)
T = TypeVar("T")

OWN_ALLOCATOR, STOCK_ALLOCATOR = ALLOCATORS = ("ortrocm", "onnxruntime")
WHILE_COMPILING = ("wait", "cpu")
LIMIT_OPTIONS = ("gpu_mem_limit", "migraphx_mem_limit")
# What ONNX Runtime takes, and reports, for "no limit".
_UNLIMITED_OPTION_VALUES = ("0", str(2**64 - 1))
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_FOREVER = ("never", "none", "off", "inf")
_SECONDS_IN = {
    unit: seconds
    for seconds, units in (
        (0.001, ("ms",)),
        (1, ("", "s", "sec", "secs", "second", "seconds")),
        (60, ("m", "min", "mins", "minute", "minutes")),
        (3600, ("h", "hr", "hour", "hours")),
    )
    for unit in units
}


@dataclass(frozen=True)
class Keywords:
    """The arguments that ortrocm adds to a session, as the caller gave them."""

    memory_limit: object = None
    device: object = None
    require_gpu: object = None
    reserve: object = None
    reserve_timeout: object = None
    allocator: object = None
    unload_after: object = None
    name: object = None
    verify: object = None
    while_compiling: object = None
    pad: object = None


@dataclass(frozen=True)
class Settings:
    limit: Limit
    device: object
    device_setting: str
    require_gpu: bool
    reserve: bool
    reserve_timeout: float
    allocator: str
    allocator_setting: str
    unload_after: float  # infinite for never
    name: str | None
    verify: bool | None  # None for on MIGraphX alone
    cpu_while_compiling: bool
    pad: bool

    @property
    def auto_device(self) -> bool:
        return is_auto(self.device)

    @property
    def names_device(self) -> bool:
        return self.device is not None and not (self.auto_device or is_cpu(self.device))


@dataclass(frozen=True)
class CacheSettings:
    folder: str | None  # None for no cache
    limit: Limit
    named: bool = False  # by the user, who then answers for who can write there
    of_provider: bool = False  # the provider has been given a folder for its own cache
    recompile: bool = False


def is_auto(device: object) -> bool:
    return isinstance(device, str) and unquoted(device).lower() == "auto"


def is_cpu(device: object) -> bool:
    """PyTorch's `device("cpu")` counts too."""
    return unquoted(str(device)).lower() == "cpu"


def cpu_setting(device_keyword: object) -> str | None:
    """The setting that asks for the CPU, if one does. A `device_id` says only which GPU."""
    setting, device = _first("device", device_keyword, {}, ())
    return setting if is_cpu(device) else None


def session_settings(keywords: Keywords, options: Mapping[str, str]) -> Settings:
    variables.warn_of_unknown(os.environ)
    device_setting, device = _first("device", keywords.device, options, ("device_id",))
    allocator_setting, allocator = _first("allocator", keywords.allocator, {}, ())
    return Settings(
        limit=_memory_limit(keywords.memory_limit, options),
        device=device,
        device_setting=device_setting,
        require_gpu=_switch("require_gpu", keywords.require_gpu, default=False),
        reserve=_switch("reserve", keywords.reserve, default=False),
        reserve_timeout=_seconds("reserve_timeout", keywords.reserve_timeout, default=0),
        allocator=_allocator(allocator_setting, allocator),
        allocator_setting=allocator_setting,
        unload_after=_seconds("unload_after", keywords.unload_after, default=math.inf),
        name=_name(keywords.name),
        verify=_switch("verify", keywords.verify, default=None),
        cpu_while_compiling=_while_compiling(keywords.while_compiling) == "cpu",
        pad=_switch("pad", keywords.pad, default=True),
    )


def process_limit() -> Limit:
    setting, value = _first("process_limit", None, {}, ())
    return (value is None and _ray_share()) or parse_process_limit(value, setting)


def parse_process_limit(value: object, setting: str) -> Limit:
    return parse_limit("none" if value is None else value, setting)


def guard_enabled() -> bool:
    return _switch("guard", None, default=True)


def ledger_folder() -> str | None:
    _, value = _first("ledger_dir", None, {}, ())
    return os.path.abspath(os.path.expanduser(str(value))) if value else None


def cache_settings(options: Mapping[str, str]) -> CacheSettings:
    """The providers' own settings come first. Among those a variable wins, as it does on stock."""

    def theirs(variables: tuple[str, ...], names: tuple[str, ...]) -> str:
        given = [os.environ.get(f"ORT_MIGRAPHX_{name}", "") for name in variables]
        given += [options.get(name, "") for name in names]
        return next(filter(None, map(unquoted, given)), "")

    setting, size = _first("cache_limit", None, {}, ())
    limit = parse_limit("auto" if size is None else size, setting)
    own = theirs(("MODEL_CACHE_PATH", "CACHE_DIR"), ("migraphx_model_cache_dir", "cache_dir"))
    named = own or str(_first("cache_dir", None, {}, ())[1] or "on")
    word = "" if own else named.lower()
    disabled = theirs(("DISABLE_COMPILED_MODEL_CACHING",), ("disable_caching",)).lower() in _TRUE
    if disabled or word in (*_FALSE, "none"):
        return CacheSettings(None, limit, of_provider=bool(own))
    recompile = theirs(("FORCE_RECOMPILE",), ("force_recompile",)).lower() in _TRUE
    if word not in (*_TRUE, "auto"):
        folder = os.path.abspath(os.path.expanduser(named))
        return CacheSettings(folder, limit, True, bool(own), recompile)
    home = os.environ.get("XDG_CACHE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.cache")
    return CacheSettings(os.path.join(home, "ortrocm"), limit, recompile=recompile)


def _ray_share() -> Limit | None:
    assigned = ray_worker.assignment()
    return Limit("Ray's num_gpus", share=assigned.share) if assigned and assigned.share else None


def _allocator(setting: str, value: object) -> str:
    name = OWN_ALLOCATOR if value is None else unquoted(str(value)).lower()
    if name not in ALLOCATORS:
        raise ValueError(
            f'{setting}={value!r} names no allocator. Write "ortrocm" or "onnxruntime".'
        )
    return name


def _while_compiling(keyword: object) -> str:
    setting, value = _first("while_compiling", keyword, {}, ())
    word = "wait" if value is None else unquoted(str(value)).lower()
    if word not in WHILE_COMPILING:
        raise ValueError(f'{setting}={value!r} is neither "wait" nor "cpu".')
    return word


def _seconds(name: str, keyword: object, *, default: float) -> float:
    setting, value = _first(name, keyword, {}, ())
    if value is None:
        return default
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, str):
        text = unquoted(value).lower()
        if (match := _DURATION.fullmatch(text)) and match[2] in _SECONDS_IN:
            return float(match[1]) * _SECONDS_IN[match[2]]
        if text in _FOREVER:
            return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        kind = TypeError if keyword is not None else ValueError
        raise kind(
            f'{setting} must be a number of seconds, like 300 or "5m", or "never", not {value!r}.'
        )
    if not float(value) >= 0:
        raise ValueError(f"{setting}={value!r} must be 0 or more seconds.")
    return float(value)


def _name(value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"name must be a string, not {value!r}.")
    return value


def _memory_limit(keyword: object, options: Mapping[str, str]) -> Limit:
    setting, value = _first("memory_limit", keyword, options, LIMIT_OPTIONS)
    if setting in LIMIT_OPTIONS and value in _UNLIMITED_OPTION_VALUES:
        value = "none"
    if value is None and (share := _ray_share()):
        return share
    return parse_limit("auto" if value is None else value, setting)


def _switch(name: str, keyword: object, *, default: T) -> bool | T:
    setting, value = _first(name, keyword, {}, ())
    if value is None:
        return default
    text = str(value).lower()
    if text not in _TRUE + _FALSE:
        raise ValueError(f"{setting}={value!r} is neither true nor false. Write 1 or 0.")
    return text in _TRUE


def _first(
    name: str, keyword: object, options: Mapping[str, str], option_names: tuple[str, ...]
) -> tuple[str, object]:
    """The setting that applies, and its value; None if it is not set anywhere."""
    given = [(option, options[option]) for option in option_names if option in options]
    if keyword is not None:
        for option, value in given:
            if value != str(keyword):
                log.info("%s=%r overrides the provider option %s=%s", name, keyword, option, value)
        return name, keyword
    if given:
        return given[0]
    variable = f"ORTROCM_{name.upper()}"
    value = unquoted(os.environ.get(variable, ""))
    return (variable, value) if value else (name, None)
