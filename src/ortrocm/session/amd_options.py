"""Turns the caller's SessionOptions into those from which a model is loaded on an AMD GPU."""

import os
from typing import TYPE_CHECKING, Any

import onnxruntime

from ortrocm.errors import warn
from ortrocm.ort import copying, variables
from ortrocm.providers.choice import Choice
from ortrocm.session import node_placement, optimized_model
from ortrocm.session.cpu_fallback import GpuUnavailable

if TYPE_CHECKING:
    from ortrocm.session.create import Request


def prepare(request: "Request", choice: Choice) -> tuple[Any, bool]:
    """Also says whether they are a copy, which is best: the caller may go on changing theirs."""
    given = request.options or None
    if not (given is None or isinstance(given, onnxruntime.SessionOptions)):
        raise TypeError(f"sess_options must be a SessionOptions, not {given!r}.")
    from_model = request.read_config_from_model and os.getenv(variables.CONFIG_FROM_MODEL) == "1"
    if obstacle := copying.obstacle(given):
        reason = f"the session options cannot be copied: {obstacle}"
        if choice.amd[0].is_plugin:
            raise GpuUnavailable(
                f"AMD's plugin cannot be attached, because {reason}. Upgrade ortrocm, or attach "
                "the plugin yourself with add_provider_for_devices."
            )
        if from_model:
            warn(f"{variables.CONFIG_FROM_MODEL} is ignored, because {reason}.")
        return given, False
    if from_model:
        given = copying.from_model(given, request.model)
    if not request.providers:
        given = optimized_model.write_on_cpu(request.model, given, request.disabled_optimizers)
    recording = node_placement.with_record(given)
    return copying.copy(given) if recording is given else recording, True
