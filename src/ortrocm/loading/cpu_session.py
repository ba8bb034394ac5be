"""A GPU session's model on the CPU."""

from typing import Any

from ortrocm.ort import c_api, copying

_WRITES_CONTEXT = "ep.context_enable"


def without_files(options: Any) -> Any:
    """The options for a second session, which must not write the files that the first one does."""
    if options is None or copying.obstacle(options):
        return options
    options = copying.copy(options)
    options.enable_profiling, options.optimized_model_filepath = False, ""
    if c_api.config_entry(options, _WRITES_CONTEXT) == "1":
        c_api.set_config_entry(options, _WRITES_CONTEXT, "0")
    return options
