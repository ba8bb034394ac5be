"""Decides which providers a request means on this build of ONNX Runtime."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ortrocm.installation import INSTALL_ADVICE
from ortrocm.providers.migraphx import Migraphx
from ortrocm.providers.options import CPU, CUDA, MIGRAPHX, ROCM, Options, translate
from ortrocm.providers.provider import Provider
from ortrocm.providers.rocm import Rocm

log = logging.getLogger(__name__)

MANAGED = {provider.name: provider for provider in (Rocm(), Migraphx())}
# Azure is in every stock build and runs no kernel.
HOST_PROVIDERS = (CPU, "AzureExecutionProvider")
_INTERCHANGEABLE = (ROCM, MIGRAPHX, CUDA)


@dataclass(frozen=True)
class Choice:
    providers: dict[str, Options]
    amd: tuple[Provider, ...] = ()  # those of them that ortrocm sets up
    lacking: str | None = None  # why a request for a GPU is left with none

    @property
    def amd_options(self) -> Options:
        return {k: v for p in reversed(self.amd) for k, v in self.providers[p.name].items()}

    @property
    def accelerators(self) -> list[str]:
        return [name for name in self.providers if name not in HOST_PROVIDERS]


def choose(
    requested: Mapping[str, Options], built_in: Collection[str], plugins: Collection[str] = ()
) -> Choice:
    substitute = next((name for name in _INTERCHANGEABLE if name in built_in), None)
    requested = requested or {substitute or ROCM: {}}
    if next(iter(requested)) == CPU:
        # The CPU takes every node, so a GPU provider after it would only hold memory.
        if unused := [name for name in requested if name in _INTERCHANGEABLE]:
            log.warning("%s comes first, so %s is left out", CPU, ", ".join(unused))
        return Choice({name: options for name, options in requested.items() if name not in unused})

    providers: dict[str, Options] = {}
    changes = []
    for name, options in requested.items():
        if name in built_in or name in plugins:
            target = name
        elif name in _INTERCHANGEABLE and substitute:
            target = substitute
            changes.append(f"{name} becomes {target}")
        else:
            changes.append(f"{name} is dropped")
            continue
        if target != name or (target in MANAGED and target in built_in):
            options, renamed = translate(options, target)
            changes += renamed
        # What was written for a provider itself wins over what was translated for it.
        earlier = providers.get(target, {})
        providers[target] = {**earlier, **options} if target == name else {**options, **earlier}

    choice = Choice(
        providers, tuple(MANAGED[p] for p in providers if p in MANAGED and p in built_in)
    )
    if changes and not choice.accelerators:
        missing = " or ".join(name for name in requested if name not in providers)
        advice = "Pass one of those, or none at all." if substitute else INSTALL_ADVICE
        reason = f"this ONNX Runtime has no {missing}, only {', '.join(built_in)}. {advice}"
        return Choice(providers, lacking=reason)
    if changes:
        log.warning("For this build of ONNX Runtime, %s", "; ".join(changes))
    return choice
