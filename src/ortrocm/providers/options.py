"""The providers' options, and how one provider's are said to another."""

import difflib
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ortrocm.settings import LIMIT_OPTIONS

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
ROCM = "ROCMExecutionProvider"
MIGRAPHX = "MIGraphXExecutionProvider"
PLUGIN = "AMD's MIGraphX plugin"  # it goes by the name that it is registered under

Options = dict[str, str]

_CUDA_AND_ROCM = """
    device_id gpu_mem_limit arena_extend_strategy do_copy_in_default_stream
    has_user_compute_stream user_compute_stream
    gpu_external_alloc gpu_external_free gpu_external_empty_cache
    tunable_op_enable tunable_op_tuning_enable tunable_op_max_tuning_duration_ms
"""
_CUDA = """
    cudnn_conv_algo_search cudnn_conv_use_max_workspace cudnn_conv1d_pad_to_nc1d enable_cuda_graph
    enable_skip_layer_norm_strict_mode prefer_nhwc use_ep_level_unified_stream use_tf32
    fuse_conv_bias sdpa_kernel
"""
_ROCM = "miopen_conv_exhaustive_search miopen_conv_use_max_workspace enable_hip_graph"
_MIGRAPHX = """
    device_id migraphx_mem_limit migraphx_arena_extend_strategy migraphx_exhaustive_tune
    migraphx_fp16_enable migraphx_bf16_enable migraphx_fp8_enable migraphx_int8_enable
    migraphx_int8_calibration_table_name migraphx_int8_use_native_calibration_table
    migraphx_model_cache_dir
    migraphx_external_alloc migraphx_external_free migraphx_external_empty_cache
"""
# The plugin takes these with the built-in provider's prefix too (mgx_options.h).
_EITHER_WAY = """
    fp16_enable bf16_enable fp8_enable int8_enable exhaustive_tune
    int8_calibration_table_name int8_use_native_calibration_table
"""
_PREFIXED = {name: f"migraphx_{name}" for name in _EITHER_WAY.split()}
_PLUGIN = """
    device_id cache_dir disable_caching force_recompile compute_mode dump_subgraphs model_arch
    hip_graph_enable max_dynamic_batch compile_batches coalesce_io mlss_use_specific_ops
    cpu_control_flow static_pad_seq static_pad_seq_len static_pad_inputs static_pad_outputs
"""
USER_STREAM = "user_compute_stream"
# AMD's fork of the built-in provider has these three of the plugin's, with the prefix.
_FORK = {n: f"migraphx_{n}" for n in ("max_dynamic_batch", "compile_batches", "hip_graph_enable")}
OF_SOME_BUILDS = {
    MIGRAPHX: frozenset([USER_STREAM, f"has_{USER_STREAM}", *_FORK.values()]),
    PLUGIN: frozenset([USER_STREAM, f"has_{USER_STREAM}"]),
}
_NAMES = {
    CUDA: frozenset((_CUDA_AND_ROCM + _CUDA).split()),
    ROCM: frozenset((_CUDA_AND_ROCM + _ROCM).split()),
    MIGRAPHX: OF_SOME_BUILDS[MIGRAPHX].union(_MIGRAPHX.split()),
    PLUGIN: OF_SOME_BUILDS[PLUGIN].union(_PLUGIN.split(), _PREFIXED, _PREFIXED.values()),
}
_ALL_NAMES = frozenset().union(*_NAMES.values())
# cudnn_conv_algo_search has no counterpart: its EXHAUSTIVE is a default, MIOpen's takes minutes.
_SYNONYMS = (
    {"cudnn_conv_use_max_workspace", "miopen_conv_use_max_workspace"},
    {"enable_cuda_graph", "enable_hip_graph"},
    {"migraphx_model_cache_dir", "cache_dir"},
    *map(set, _PREFIXED.items()),
    *map(set, _FORK.items()),
)
MIGRAPHX_FAILED = "Failed to call function"  # whatever has failed; the reason goes to stderr
MIGRAPHX_CACHE_FOLDER = "migraphx_model_cache_dir"
CACHE_OPTIONS = (MIGRAPHX_CACHE_FOLDER, "cache_dir")
CACHE_VARIABLES = (b"ORT_MIGRAPHX_MODEL_CACHE_PATH", b"ORT_MIGRAPHX_CACHE_DIR")
_SETTINGS = ("device_id", *LIMIT_OPTIONS)


class _AnyName:
    def __contains__(self, name: str) -> bool:
        return True


def normalised(providers: Any, provider_options: Any) -> dict[str, Options]:
    """A copy of the request, checked by ONNX Runtime's own rules, with names spelt its way."""
    from ortrocm.ort import private

    providers = [providers] if isinstance(providers, str) else providers
    names, values = private.normalise_providers(providers, provider_options, _AnyName())
    request: dict[str, Options] = {}
    for typed, options in zip(names, values, strict=True):
        # ONNX Runtime has made text of each value. A setting of None is one that was not set.
        given = {k: v for k, v in options.items() if not (k in _SETTINGS and v == "None")}
        name = _respelt(typed)
        request[name] = {**given, **request.get(name, {})}
    return request


def stem(provider: str) -> str:
    """What "ROCMExecutionProvider", "ROCmExecutionProvider" and " rocm" have in common."""
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", provider)).lower()
    return re.sub(r"(execution)?provider$|ep$", "", letters)


def _respelt(typed: str) -> str:
    from ortrocm.ort import private

    known = private.get_all_providers()
    if typed in known:
        return typed
    # A plugin has whichever name it was registered under.
    if any(typed == d.ep_name for d in private.get_ep_devices()):
        return typed
    return next((name for name in (ROCM, MIGRAPHX, *known) if stem(name) == stem(typed)), typed)


def translate(options: Mapping[str, str], provider: str) -> tuple[Options, list[str]]:
    """The options in `provider`'s terms, and what was changed.

    A name that no table has is kept: releases add options, so the provider is the judge.
    """
    translated, changes = {}, []
    for name, value in options.items():
        synonyms = next((group for group in _SYNONYMS if name in group), set())
        if name in _NAMES[provider] or name not in _ALL_NAMES:
            translated[name] = without_quotes(value) if name == MIGRAPHX_CACHE_FOLDER else value
        elif name in _SETTINGS and provider != CUDA:
            translated[name] = value
        elif counterpart := next(iter(synonyms & _NAMES[provider]), None):
            translated[counterpart] = without_quotes(value)
            changes.append(f"{name} becomes {counterpart}")
        else:
            changes.append(f"{name} is dropped")
    return translated, changes


def without_settings(options: Mapping[str, str]) -> Options:
    return {name: value for name, value in options.items() if name not in _SETTINGS}


def is_on(value: str | None) -> bool:
    return value is not None and value.lower() not in ("", "0", "false")


def option_error(error: Exception, providers: Mapping[str, Options]) -> ValueError | None:
    """The user's mistake, if that is why a provider refused to start. The keys are dialects."""
    match = re.search(
        r'(Unknown provider option:|Failed to parse provider option) "(.*?)"', str(error)
    )
    provider = next((p for p, options in providers.items() if match and match[2] in options), None)
    if not match or provider not in (ROCM, MIGRAPHX, PLUGIN) or match[2] in _SETTINGS:
        return None
    name = match[2]
    if match[1].startswith("Failed"):
        wanted = "kNextPowerOfTwo or kSameAsRequested" if "strategy" in name else "a number, 0 or 1"
        wanted = "eager, balanced or maximum" if name == "compute_mode" else wanted
        return ValueError(
            f"{provider} cannot read {name}={providers[provider][name]!r}. Give {wanted}."
        )
    close = difflib.get_close_matches(name, _ALL_NAMES - {name}, n=1)
    certain = _NAMES[provider] - OF_SOME_BUILDS.get(provider, frozenset()) - {name}
    return ValueError(
        f"{provider} has no option {name!r}."
        + (f" Did you mean {close[0]!r}?" if close else "")
        + f" Its options are: {', '.join(sorted(certain))}."
    )


def without_quotes(path: str) -> str:
    """MIGraphX reports a path as C++ prints one: in quotes, with escapes."""
    if len(path) >= 2 and path[0] == path[-1] == '"':
        return re.sub(r"\\(.)", r"\1", path[1:-1])
    return path
