"""One call of run() or run_with_ort_values(), as it passes from step to step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ortrocm.lazy import cached_property
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.runs import Shape, run_feed, shape_of
from ortrocm.ort.private import NativeValue, native_value

# LoadedModel's run, run_with_ort_values or run_and_keep.
Method = Callable[[LoadedModel, Any, Any, Any], Any]


@dataclass
class Run:
    method: Method
    output_names: Any
    feed: Mapping[str, Any]
    options: Any
    is_doubted: bool = False  # A padded answer to this feed has just differed from the CPU's.

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape_of(value) for name, value in self.feed.items()}

    @property
    def is_on_the_host(self) -> bool:
        values = map(native_value, self.feed.values())
        tensors = (each for each in values if isinstance(each, NativeValue) and each.is_tensor())
        return all(tensor.device_name().lower() == "cpu" for tensor in tensors)

    @property
    def is_a_warm_up(self) -> bool:
        return self.method is LoadedModel.run_and_keep

    def on(self, model: LoadedModel) -> Any:
        """For a model on the CPU, which needs no lease."""
        return run_feed(model, False, self.method, self.output_names, self.feed, self.options)
