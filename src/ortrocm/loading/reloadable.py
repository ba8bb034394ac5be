"""Whether a model would come back the same if it were unloaded, and how often it comes back."""

import itertools
import math
import time

from ortrocm.errors import warn
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.recipe import Recipe
from ortrocm.model.source import ModelChanged
from ortrocm.providers.options import is_on

# What a provider builds up as it runs, and a fresh one would lack.
_STATEFUL_OPTIONS = {
    "enable_hip_graph": "its captured graph would be lost",
    "tunable_op_tuning_enable": "its tuning results would be lost",
}
# Models are loaded over and over if this many have been needed again within so many seconds.
_MOST_QUICK_RETURNS, _QUICK_RETURN = 10, 60
_quick_returns = itertools.count(1)


class Reloadable:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._left_at = -math.inf

    def obstacle(self, model: LoadedModel | None) -> str | None:
        recipe = self._recipe
        for options in recipe.providers.values():
            for name, loss in _STATEFUL_OPTIONS.items():
                if is_on(options.get(name)):
                    return loss
        if recipe.source.outline.has_generator:
            return "its random numbers would start from the beginning"
        if recipe.options.enable_profiling and not recipe.profiling_ended:
            return "its profile would be lost before end_profiling()"
        if model and not all(binding.can_leave() for binding in list(model.dependants)):
            return "without the guard, the inputs of its IOBindings cannot be carried over"
        if model and model.exposed:
            return "the program has taken its private `_sess`, and may have pointers into that"
        return recipe.source.obstacle()

    def futility(self, model: LoadedModel | None) -> str | None:
        """One live tensor keeps all of ONNX Runtime's arena, and the weights in it."""
        if model and not model.pooled and any(b.pins_memory() for b in list(model.dependants)):
            return "an IOBinding's output keeps its whole arena alive"
        return None

    def prepare(self, model: LoadedModel) -> str | None:
        """Makes sure that the model can come back, or returns why it cannot."""
        if obstacle := self.obstacle(model):
            return obstacle
        try:
            self._recipe.source = self._recipe.source.outlasting_deletion()
        except ModelChanged as error:
            return error.reason
        return None

    def check_setting(self, unload_after: float, label: str) -> None:
        if math.isfinite(unload_after) and (obstacle := self.obstacle(None)):
            warn(f"unload_after has no effect on {label}: {obstacle}.")

    def was_automatic(self) -> None:
        self._left_at = time.monotonic()

    def has_come_back(self) -> None:
        absence, self._left_at = time.monotonic() - self._left_at, -math.inf
        if absence < _QUICK_RETURN and next(_quick_returns) == _MOST_QUICK_RETURNS:
            warn(
                f"Models are being loaded over and over: {_MOST_QUICK_RETURNS} times, one was "
                f"needed within {_QUICK_RETURN} s of being unloaded, and its run had to wait. Use "
                "fewer models at a time, or give them more memory or a longer unload_after."
            )
