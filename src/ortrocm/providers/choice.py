"""Decides which providers a request means on this build of ONNX Runtime."""

import difflib
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ortrocm.installation import INSTALL_ADVICE
from ortrocm.providers.migraphx import Migraphx
from ortrocm.providers.migraphx_plugin import MigraphxPlugin
from ortrocm.providers.options import CPU, CUDA, MIGRAPHX, ROCM, Options, stem, translate
from ortrocm.providers.provider import Provider
from ortrocm.providers.rocm import Rocm

log = logging.getLogger(__name__)

MANAGED: dict[str, Provider] = {provider.name: provider for provider in (Rocm(), Migraphx())}
# The plugin is first: the first prefix that matches counts, and MIGraphX's matches its file too.
HOOKED = tuple(library for p in (MigraphxPlugin(), *MANAGED.values()) for library in p.hooked)
# Azure is in every stock build and runs no kernel.
HOST_PROVIDERS = (CPU, "AzureExecutionProvider")
INTERCHANGEABLE = (ROCM, MIGRAPHX, CUDA)


@dataclass(frozen=True)
class Choice:
    providers: dict[str, Options]
    amd: tuple[Provider, ...] = ()  # those of them that ortrocm sets up
    lacking: str | None = None  # why a request for a GPU is left with none
    attached_gpu: int | None = None  # where the program has attached AMD's plugin itself

    @property
    def amd_options(self) -> Options:
        return {k: v for p in reversed(self.amd) for k, v in self.providers[p.name].items()}

    @property
    def by_dialect(self) -> dict[str, Options]:
        return {provider.dialect: self.providers[provider.name] for provider in self.amd}

    @property
    def accelerators(self) -> list[str]:
        return [name for name in self.providers if name not in HOST_PROVIDERS]


def choose(
    requested: Mapping[str, Options],
    built_in: Collection[str],
    plugins: Collection[str] = (),
    amd_plugin: Provider | None = None,
) -> Choice:
    """`plugins` are registered, and pass untouched. `amd_plugin` need not be registered yet."""
    managed = {name: provider for name, provider in MANAGED.items() if name in built_in}
    substitute = next((name for name in INTERCHANGEABLE if name in built_in), None)
    # ONNX Runtime takes providers by name or attached, never both, so one that is named wins.
    if amd_plugin and not any(n in built_in and n not in HOST_PROVIDERS for n in requested):
        managed, substitute = {amd_plugin.name: amd_plugin}, amd_plugin.name
    requested = requested or {substitute or ROCM: {}}
    if next(iter(requested)) == CPU:
        # The CPU takes every node, so a GPU provider after it would only hold memory.
        if unused := [name for name in requested if name in (*INTERCHANGEABLE, substitute)]:
            log.warning("%s comes first, so %s is left out", CPU, ", ".join(unused))
        return Choice({name: options for name, options in requested.items() if name not in unused})

    providers: dict[str, Options] = {}
    changes = []
    for name, options in requested.items():
        if name in built_in or name in plugins or name in managed:
            target = name
        elif name in INTERCHANGEABLE and substitute:
            target = substitute
            changes.append(f"{name} becomes {target}")
        else:
            changes.append(f"{name} is dropped{_hint(name)}")
            continue
        if target != name or target in managed:
            dialect = managed[target].dialect if target in managed else target
            options, renamed = translate(options, dialect)
            changes += renamed
        # What was written for a provider itself wins over what was translated for it.
        earlier = providers.get(target, {})
        providers[target] = {**earlier, **options} if target == name else {**options, **earlier}

    choice = Choice(providers, tuple(managed[name] for name in providers if name in managed))
    if changes and not choice.accelerators:
        missing = " or ".join(name + _hint(name) for name in requested if name not in providers)
        advice = "Pass one of those, or none at all." if substitute else INSTALL_ADVICE
        there = ", ".join(dict.fromkeys([*managed, *built_in]))
        reason = f"this ONNX Runtime has no {missing}, only {there}. {advice}"
        return Choice(providers, lacking=reason)
    if changes:
        log.warning("For this build of ONNX Runtime, %s", "; ".join(changes))
    return choice


def _hint(name: str) -> str:
    """For a slip in one of the usual names. They all end alike, so that part is left out."""
    stems = {stem(known): known for known in (*INTERCHANGEABLE, CPU)}
    close = difflib.get_close_matches(re.sub(r"exe.*|prov.*", "", stem(name)), stems, 1, 0.75)
    return f" (did you mean {stems[close[0]]}?)" if close and stems[close[0]] != name else ""
