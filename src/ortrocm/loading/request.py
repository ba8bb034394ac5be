"""One call of run() or run_with_ort_values(), as it passes from step to step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ortrocm.lazy import cached_property
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.runs import Shape, shape_of
from ortrocm.ort.private import NativeValue, native_value

# LoadedModel.run, or LoadedModel.run_with_ort_values.
Method = Callable[[LoadedModel, Any, Any, Any], Any]


@dataclass
class Run:
    method: Method
    output_names: Any
    feed: Mapping[str, Any]
    options: Any

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape_of(value) for name, value in self.feed.items()}

    @property
    def is_on_the_host(self) -> bool:
        values = map(native_value, self.feed.values())
        tensors = (each for each in values if isinstance(each, NativeValue) and each.is_tensor())
        return all(tensor.device_name().lower() == "cpu" for tensor in tensors)

    def on(self, model: LoadedModel) -> Any:
        return self.method(model, self.output_names, self.feed, self.options)
