"""What MIGraphX's built-in provider and AMD's plugin have in common."""

import os

from ortrocm.providers.options import USER_STREAM, Options, is_on
from ortrocm.providers.provider import Provider


class MigraphxBase(Provider):
    compiles_for_each_shape = True

    def allocator_obstacle(self, given: Options) -> str | None:
        """With these, work is queued on other streams than a run's own."""
        if is_on(given.get(USER_STREAM)):
            return "the caller's stream may still be working when a run returns"
        graphs = (given.get(f"{prefix}hip_graph_enable") for prefix in ("", "migraphx_"))
        if any(map(is_on, (os.environ.get("ORT_MIGRAPHX_HIP_GRAPH_ENABLE"), *graphs))):
            return "a captured graph keeps using its tensors' addresses"
        return None
