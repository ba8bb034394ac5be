"""Finds out which providers a model's nodes went to.

A provider that takes no node is still first in get_providers(). From 1.24 ONNX Runtime keeps a
record on request. Before that only its verbose log tells, and a session that is verbose stays so in
every run. But weights go where their nodes are, so a model with weights on the GPU needs no asking,
and only one that has none there is loaded a second time, to read that log. Where nothing counts the
weights, a large model gets the benefit of the doubt.
"""

import logging
import re
from collections import Counter
from typing import Any

import onnxruntime

from ortrocm import _native
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.recipe import Recipe
from ortrocm.ort import c_api, copying, private
from ortrocm.providers.choice import MANAGED
from ortrocm.sizes import MIB

log = logging.getLogger(__name__)

_RECORD = "session.record_ep_graph_assignment_info"
_KEEPS_RECORD = hasattr(private.NativeSession, "get_provider_graph_assignment_info")
# From VerifyEachNodeIsAssignedToAnEp (session_state.cc, 1.17 to 1.23).
_PLACED = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
_QUICK_TO_LOAD = MIB


def with_record(options: Any) -> Any:
    """A copy of the options that asks for the record, or the same ones if none can be had."""
    valid = options is None or isinstance(options, onnxruntime.SessionOptions)
    if not (_KEEPS_RECORD and valid) or copying.obstacle(options):
        return options
    options = copying.copy(options)
    if c_api.config_entry(options, _RECORD) is None:
        options.add_session_config_entry(_RECORD, "1")
    return options


def recorded(native: Any, options: Any) -> Counter[str]:
    """Nodes by provider. It is empty with no record, as for a model in ONNX Runtime's format."""
    counts = Counter[str]()
    if _KEEPS_RECORD and c_api.config_entry(options, _RECORD) == "1":
        for piece in native.get_provider_graph_assignment_info():
            counts[piece.ep_name] += len(piece.get_nodes())
    return counts


def count_nodes(model: LoadedModel, recipe: Recipe) -> Counter[str]:
    """Nodes by provider, of a model just loaded. Empty if it has none, or was not worth asking."""
    if counts := recorded(model.native, recipe.options):
        return counts
    if _is_in_doubt(model, recipe) and not c_api.obstacle() and not recipe.source.obstacle():
        log.debug("Loading the model once more, to see where its nodes go")
        memory = recipe.account.new_model(pooled=False, one_run_at_a_time=False)
        try:
            with recipe.source.again() as (content, _files):
                return Counter(memory.load(lambda: _logged(recipe, content), 0, False))
        except Exception as error:  # the session itself is sound
            log.debug("That failed: %s", error)
    return Counter()


def _is_in_doubt(model: LoadedModel, recipe: Recipe) -> bool:
    if any(provider not in MANAGED.values() for provider in recipe.managed):
        return False  # a plugin cannot be asked for by name
    compiles = any(provider.compiles_for_each_shape for provider in recipe.managed)
    if model.memory and model.memory.has_weights_on_host:
        return False  # ONNX Runtime asked for them on the GPU
    # The ROCm provider makes its libraries' handles even with no node, so its total tells nothing.
    if compiles and recipe.account.guarded:
        has_program = recipe.cache and recipe.cache.forecast.knows_the_steps  # It may be to come.
        return not (has_program or recipe.account.usage().peak)
    if recipe.pooled and model.memory:
        return not model.memory.weights
    outline = recipe.source.outline
    weightless = outline.readable and not outline.initializers
    return not compiles and (weightless or recipe.source.size <= _QUICK_TO_LOAD)


def _logged(recipe: Recipe, model: str | bytes) -> dict[str, int]:
    options = copying.copy(recipe.options)
    options.log_severity_level, options.intra_op_num_threads = 0, 1
    options.enable_profiling, options.optimized_model_filepath = False, ""
    session_log = _native.SessionLog(options, "placed on [")
    native = private.parse(options, model)
    try:
        native.initialize_session(
            list(recipe.providers), list(recipe.providers.values()), recipe.disabled_optimizers
        )
    finally:
        del native  # it logs until it goes
    return {name: int(n) for name, n in _PLACED.findall("\n".join(session_log.messages()))}
