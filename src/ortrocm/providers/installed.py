"""What a request means in this process: with its build, its plugins and the caller's options."""

import contextlib
import dataclasses
from typing import Any

from ortrocm import installation
from ortrocm.errors import warn
from ortrocm.hardware.discovery import survey
from ortrocm.model import tiny_models
from ortrocm.ort import c_api, copying, private
from ortrocm.providers import plugin_registration
from ortrocm.providers.choice import INTERCHANGEABLE, Choice, choose
from ortrocm.providers.migraphx_plugin import MigraphxPlugin
from ortrocm.providers.options import Options
from ortrocm.settings import Settings


def resolve(requested: dict[str, Options], session_options: Any) -> Choice:
    """The choice is empty if the options have providers attached that ortrocm passes through."""
    has_providers = copying.has_providers(session_options)
    attached = _attached_plugin(session_options) if has_providers else None
    if has_providers and not requested:
        return attached or Choice({})

    plugin = attached.amd[0] if attached else usable_plugin()
    others = [device.ep_name for device in plugin_registration.ep_devices()]
    choice = choose(requested, _built_in(), others, plugin)
    if not (plugin and has_providers and plugin in choice.amd):
        return choice
    if not attached and copying.obstacle(session_options) and plugin_registration.devices():
        return Choice({})  # what is attached cannot be seen, and naming the plugin gives the CPU
    if not attached:
        reason = "AMD's plugin cannot join the providers that the session options have attached."
        return Choice({}, lacking=f"{reason} Pass options without them.")
    options = {**attached.providers[plugin.name], **choice.providers[plugin.name]}
    return dataclasses.replace(attached, providers={plugin.name: options})


def usable_plugin() -> MigraphxPlugin | None:
    """AMD's plugin, if it is there and no provider for a GPU is built in."""
    if set(INTERCHANGEABLE) & set(_built_in()):
        return None
    if devices := plugin_registration.devices():
        return MigraphxPlugin(devices[0].ep_name)
    return MigraphxPlugin() if installation.plugin() else None


def on_attached_gpu(wanted: Settings, choice: Choice) -> Settings:
    """Nothing can take a device out of a SessionOptions again."""
    if choice.attached_gpu is None:
        return wanted
    named = survey().find(wanted.device, wanted.device_setting) if wanted.names_device else None
    if wanted.auto_device or (named and named.device.index != choice.attached_gpu):
        warn(
            f"{wanted.device_setting}={wanted.device!r} cannot be applied: the session options "
            f"have GPU {choice.attached_gpu} attached. Attach nothing, and ortrocm does it."
        )
    return dataclasses.replace(wanted, device=choice.attached_gpu, device_setting="device_id")


def _built_in() -> list[str]:
    """ONNX Runtime lists a plugin with them, once it is registered."""
    plugin_names = {device.ep_name for device in plugin_registration.devices()}
    available = private.get_available_providers()  # patch() can change the public one
    return [name for name in available if name not in plugin_names]


def _attached_plugin(session_options: Any) -> Choice | None:
    """Options do not tell what is attached to them, but a session made with them does."""
    names = {device.ep_name for device in plugin_registration.devices()}
    if not names or copying.obstacle(session_options):
        return None
    options = copying.copy(session_options)
    options.optimized_model_filepath, options.enable_profiling = "", False
    options.log_severity_level = 4
    for key, value in (("session.load_model_format", "ONNX"), ("ep.context_enable", "0")):
        if c_api.config_entry(options, key):
            c_api.set_config_entry(options, key, value)
    native = private.parse(options, tiny_models.relu())
    ordinal = 0
    # Options that are meant for the caller's model can fail here, after the providers are set up.
    with contextlib.suppress(Exception):
        native.initialize_session([], [], set())
        ordinal = native.input_meminfos[0].device_id
    if not (name := next((name for name in native.get_providers() if name in names), None)):
        return None
    given = {"device_id": str(ordinal), **native.get_provider_options()[name]}
    return Choice({name: given}, (MigraphxPlugin(name),), attached_gpu=int(given["device_id"]))
