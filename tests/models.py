"""Models and workloads for tests and benchmarks."""

import functools
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def model(nodes, shape, weights=(), inputs=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph(nodes, "test", [x, *inputs], [y], weights)
    domains = {"", *(node.domain for node in nodes)}
    opsets = [helper.make_opsetid(domain, 1 if domain else 17) for domain in sorted(domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


@functools.cache
def chain(width=8, layers=1, batch="batch"):
    """`layers` MatMuls in a row that add up to the identity."""
    names = ["x", *(f"t{layer}" for layer in range(1, layers)), "y"]
    shifts = [*range(1, layers), -sum(range(1, layers))]  # all differ, so none is deduplicated
    weights = [
        numpy_helper.from_array(np.roll(np.eye(width, dtype=np.float32), shift, 1), f"w{layer}")
        for layer, shift in enumerate(shifts)
    ]
    nodes = [
        helper.make_node("MatMul", [names[layer], f"w{layer}"], [names[layer + 1]])
        for layer in range(layers)
    ]
    return model(nodes, [batch, width], weights)


def rows(count=4, width=8):
    return {"x": np.arange(count * width, dtype=np.float32).reshape(count, width)}


def blank_rows(count, width):
    """An input whose pages are never touched, for runs that skip the arithmetic."""
    return {"x": np.zeros((count, width), np.float32)}


@functools.cache
def downloaded(*location):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    return try_to_load_from_cache(*location) or hf_hub_download(*location)


def minilm():
    return downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch, length):
    ones = np.ones((batch, length), np.int64)
    return {"input_ids": ones, "attention_mask": ones, "token_type_ids": 0 * ones}


def workload(name, seed=0):
    """A model and its inputs, in order."""
    if name == "matmul_growing":
        return chain(2048, 10), [blank_rows(n, 2048) for n in range(1000, 20001, 1000)]
    if name == "minilm_growing":
        return minilm(), [tokens(32, length) for length in range(32, 513, 32)]
    draw = random.Random(seed).randint
    return minilm(), [tokens(draw(1, 32), draw(8, 512)) for _ in range(200)]


WORKLOADS = ("matmul_growing", "minilm_growing", "minilm_random")


def mebibytes(size):
    """An input of this many MiB for `chain(256)`."""
    return blank_rows(size * 1024, 256)
