"""Whether a model would come back the same. It is unloaded by choice only where that is proved."""

import re

from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.recipe import Recipe
from ortrocm.model.source import ModelChanged
from ortrocm.ort import c_api, session_options
from ortrocm.providers.options import CPU, is_on

# Provider options that only choose how a model is loaded, and build up nothing as it runs.
_SAFE_PROVIDER_OPTION = re.compile(
    r"device_id|gpu_mem_limit|arena_extend_strategy|do_copy_in_default_stream|miopen_conv_\w+"
    r"|tunable_op_enable|tunable_op_max_tuning_duration_ms|cpu_control_flow|compute_mode"
    r"|cache_dir|disable_caching|force_recompile"
    r"|migraphx_(mem_limit|arena_extend_strategy|model_cache_dir)"
    r"|(migraphx_)?(fp16_enable|bf16_enable|exhaustive_tune)"
)
# What is known to be lost with some of the others.
_LOSSES = {
    "enable_hip_graph": "its captured graph would be lost",
    "tunable_op_tuning_enable": "its tuning results would be lost",
}
# Session config entries that only steer optimisers, threads and allocators.
_SAFE_CONFIG_KEY = re.compile(
    r"(optimization|mlas)\..+|session\.(int(ra|er)_op[._]\w+|force_spinning_stop|dynamic_block_base"
    r"|disable_(prepacking|quant_qdq|double_qdq_remover|aot_function_inlining|cpu_ep_fallback)"
    r"|enable_quant_qdq_cleanup|qdqisint8allowed|qdq_matmulnbits_\w+|x64quantprecision"
    r"|set_denormal_as_zero|strict_shape_type_inference|allow_released_opsets_only"
    r"|use_device_allocator_for_initializers|record_ep_graph_assignment_info"
    r"|graph_optimizations_loop_level|(load|save)_model_format|optimized_model_external_\w+"
    r"|model_external_initializers_file_folder_path)"
)


def reload_obstacle(recipe: Recipe) -> str | None:
    """Why even a model that has to be replaced cannot be. Until it has run, it has no state."""
    lost_state = recipe.account.has_answered and _state_in_operators(recipe)
    return lost_state or recipe.source.obstacle()


def second_model_obstacle(recipe: Recipe) -> str | None:
    """Why a second copy of the model could not take turns with the first."""
    if not recipe.source.outline.readable:
        return "it is not in ONNX's own format, so its operators may keep state"
    return _state_in_operators(recipe) or recipe.source.obstacle()


def unload_obstacle(recipe: Recipe, model: LoadedModel | None) -> str | None:
    """Why a sound model must stay."""
    if not recipe.source.outline.readable:
        return "it is not in ONNX's own format, so its operators may keep state"
    if obstacle := _state_in_operators(recipe) or _unlisted_option(recipe):
        return obstacle
    if recipe.options.enable_profiling and not recipe.profiling_ended:
        return "its profile would be lost before end_profiling()"
    if model and not all(binding.can_leave() for binding in list(model.dependants)):
        return "without the guard, the inputs of its IOBindings cannot be carried over"
    if model and model.exposed:
        return "the program holds its private `_sess`, which would keep its memory"
    return recipe.source.obstacle()


def futility(model: LoadedModel | None) -> str | None:
    """One live tensor keeps all of ONNX Runtime's arena, and the weights in it."""
    if model and not model.pooled and any(b.pins_memory() for b in list(model.dependants)):
        return "an IOBinding's output keeps its whole arena alive"
    return None


def prepare_to_unload(recipe: Recipe, model: LoadedModel) -> str | None:
    """Makes sure that the model can come back, or returns why it cannot."""
    if obstacle := unload_obstacle(recipe, model):
        return obstacle
    try:
        recipe.source = recipe.source.outlasting_deletion()
    except ModelChanged as error:
        return error.reason
    return None


def _state_in_operators(recipe: Recipe) -> str | None:
    outline = recipe.source.outline
    if outline.has_generator:
        return "its random numbers would start from the beginning"
    if outline.unlisted:
        name = ".".join(filter(None, min(outline.unlisted)))
        return f"its operator {name} may keep state, which would be lost"
    return None


def _unlisted_option(recipe: Recipe) -> str | None:
    if unknown := c_api.obstacle():
        return f"its SessionOptions cannot be kept as they were: {unknown}"
    if others := recipe.providers.keys() - {CPU, *(provider.name for provider in recipe.managed)}:
        return f"{min(others)} may keep state, which would be lost"
    names = [n for given in recipe.providers.values() for n, value in given.items() if is_on(value)]
    # A plugin that the program has attached itself has its options among the config entries.
    prefix = f"ep.{recipe.managed[0].name.lower()}."
    for key in session_options.config_keys(recipe.options):
        if key.startswith(prefix):
            names += [key.removeprefix(prefix)] * is_on(c_api.config_entry(recipe.options, key))
        elif not _SAFE_CONFIG_KEY.fullmatch(key):
            return _is_unlisted(key)
    unlisted = (name for name in names if not _SAFE_PROVIDER_OPTION.fullmatch(name))
    return next((_LOSSES.get(name) or _is_unlisted(name) for name in unlisted), None)


def _is_unlisted(option: str) -> str:
    return f"its option {option} is not known to have the same effect a second time"
