"""Cuts smaller models out of a model. Only `ortrocm verify` does, so this may use onnx."""

import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortrocm.lazy import cached_property
from ortrocm.model.graph import Graph, read_graph
from ortrocm.verification.sensitivity import in_order, reads

MODEL_FILE, WEIGHTS_FILE, INPUTS_FILE = CASE_FILES = ("model.onnx", "model.data", "inputs.npz")
_LARGEST_MESSAGE = 1 << 30  # Protobuf's limit is 2 GiB.


class Case:
    """A model with all its weights, and a feed for it."""

    def __init__(self, model: onnx.ModelProto, feed: Mapping[str, Any]) -> None:
        self.model, self.feed = model, dict(feed)

    @classmethod
    def load(cls, model: str | bytes, feed: Mapping[str, Any], weights_folder: str) -> "Case":
        if isinstance(model, str):
            return cls(onnx.load(model, "protobuf"), feed)
        loaded = onnx.load_from_string(model)
        onnx.load_external_data_for_model(loaded, weights_folder)
        return cls(loaded, feed)

    @cached_property
    def graph(self) -> Graph:
        """Its nodes have the same indices as those of the model."""
        source, bare = self.model.graph, self._empty()
        for part in ("node", "input", "output"):
            getattr(bare.graph, part).extend(getattr(source, part))
        for weight in source.initializer:
            outline = onnx.TensorProto(name=weight.name, data_type=weight.data_type, dims=[1 << 30])
            bare.graph.initializer.append(weight if np.prod(weight.dims) == 1 else outline)
        return read_graph(bare.SerializeToString())

    @cached_property
    def steps(self) -> list[int]:
        """The nodes that the outputs need, in order, less those that only make constants."""
        nodes, varying, steps = self.graph.nodes, set(self.feed), []
        needed = self._ancestors(output.name for output in self.graph.outputs)
        for index in filter(needed.__contains__, in_order(nodes)):
            if not varying.isdisjoint(reads(nodes[index])):
                varying.update(nodes[index].outputs)
                steps.append(index)
        return steps

    def passed_on(self, steps: Sequence[int]) -> list[str]:
        """The values that these steps make, and that the other steps or the caller use."""
        nodes, others = self.graph.nodes, set(self.steps) - set(steps)
        used = {name for index in others for name in reads(nodes[index])}
        used.update(output.name for output in self.graph.outputs)
        return [name for index in steps for name in nodes[index].outputs if name in used]

    def cut(
        self,
        outputs: Sequence[str],
        fed: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> "Case":
        """The least that gives `outputs`, when `fed` become inputs and `fixed` become weights."""
        fed, fixed = fed or {}, fixed or {}
        source, model = self.model.graph, self._empty()
        kept = self._ancestors(outputs, {*fed, *fixed})
        used = {name for index in kept for name in reads(self.graph.nodes[index])} | {*outputs}
        declared = {value.name: value for value in (*source.value_info, *source.output)}
        graph = model.graph
        graph.node.extend(source.node[i] for i in in_order(self.graph.nodes) if i in kept)
        graph.input.extend(value for value in source.input if value.name in used)
        graph.input.extend(_declaration(name, fed[name]) for name in fed if name in used)
        graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
        graph.initializer.extend(each for each in source.initializer if each.name in used)
        graph.initializer.extend(numpy_helper.from_array(fixed[n], n) for n in fixed if n in used)
        sparse = source.sparse_initializer
        graph.sparse_initializer.extend(each for each in sparse if each.values.name in used)
        return Case(model, {k: v for k, v in {**self.feed, **fed}.items() if k in used})

    def with_inputs_fed(self, nodes: Iterable[int], values: Mapping[str, Any]) -> "Case":
        """These nodes get `values` from the feed. What they would have got becomes an output."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        renamed = {name: f"{name} from the CPU" for name in values}
        for index in nodes:
            inputs = model.graph.node[index].input
            inputs[:] = [renamed.get(name, name) for name in inputs]
        outputs = {output.name for output in model.graph.output}
        model.graph.input.extend(_declaration(renamed[name], values[name]) for name in values)
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in values if n not in outputs)
        return Case(model, {**self.feed, **{renamed[name]: values[name] for name in values}})

    @contextmanager
    def loadable(self) -> Iterator[str | bytes]:
        """The model as a session takes it. As bytes, it stays out of the default compile cache."""
        if not self._is_large():
            yield self.model.SerializeToString()
            return
        with tempfile.TemporaryDirectory(prefix="ortrocm-") as folder:
            yield self._write_model(Path(folder), {})

    def save(self, folder: Path, answer: Mapping[str, Any]) -> None:
        """`answer` is the CPU's. It gives the outputs the types that other tools insist on."""
        if others := [k for k, v in self.feed.items() if not isinstance(v, np.ndarray)]:
            raise ValueError(f"The case cannot be saved, as its input {others[0]!r} is no tensor.")
        folder.mkdir(parents=True, exist_ok=True)
        self._write_model(folder, answer)
        _write_arrays(folder / INPUTS_FILE, self.feed)

    def _write_model(self, folder: Path, answer: Mapping[str, Any]) -> str:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)  # Saving it with external data empties its weights.
        for output in model.graph.output:
            if not output.HasField("type") and isinstance(answer.get(output.name), np.ndarray):
                output.CopyFrom(_declaration(output.name, answer[output.name]))
        path = os.fspath(folder / MODEL_FILE)
        onnx.save(model, path, save_as_external_data=self._is_large(), location=WEIGHTS_FILE)
        return path

    def _is_large(self) -> bool:
        return sum(len(each.raw_data) for each in self.model.graph.initializer) > _LARGEST_MESSAGE

    def _ancestors(self, values: Iterable[str], given: Iterable[str] = ()) -> set[int]:
        nodes = self.graph.nodes
        maker = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
        for name in given:
            del maker[name]
        found, pending = set[int](), list(values)
        while pending:
            if (index := maker.get(pending.pop())) is not None and index not in found:
                found.add(index)
                pending += reads(nodes[index])
        return found

    def _empty(self) -> onnx.ModelProto:
        # Before version 4, every weight must also be listed as an input.
        return onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=onnx.GraphProto(name=self.model.graph.name or "case"),
        )


def _declaration(name: str, value: Any) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape)


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """numpy.savez takes the names as keywords, so it cannot write an input called "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
