"""Small models that the stand-in MIGraphX computes truly."""

import numpy as np
import onnx
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper

from tests.support import CPU, builds

on_migraphx = builds("migraphx", "plugin")
WIDTH = 8
node = helper.make_node


def graph_of(nodes, feed, outputs=("y",), **weights):
    """A model whose inputs are declared as in `feed`, but with an open first axis."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]][: x.ndim]
        )
        for name, x in feed.items()
    ]
    declared = [ValueInfoProto(name=each) if isinstance(each, str) else each for each in outputs]
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, declared, tensors)
    domains = sorted({"", *(each.domain for each in nodes)})
    opsets = [helper.make_opsetid(domain, 1 if domain else 17) for domain in domains]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def noise(seed=0, rows=4):
    return {"x": np.random.default_rng(seed).standard_normal((rows, WIDTH), np.float32)}


def layers(count=4, sinh_at=None, then=(), rows="n"):
    """MatMuls in a row, of which one may be a Sinh. `then` are nodes that go on from "t" to "y"."""
    names = ["x", *(f"t{index}" for index in range(1, count)), "t" if then else "y"]
    nodes, weights = [], {}
    for index in range(count):
        if index == sinh_at:
            nodes.append(node("Sinh", [names[index]], [names[index + 1]], name="the sinh"))
        else:
            nodes.append(node("MatMul", [names[index], f"w{index}"], [names[index + 1]]))
            square = np.random.default_rng(index).standard_normal((WIDTH, WIDTH), np.float32)
            weights[f"w{index}"] = np.linalg.qr(square)[0]
    model = graph_of([*nodes, *then], noise(), **weights)
    return model if rows == "n" else _with_rows(model, rows)


def on_cpu(model, feed, outputs=None):
    stock = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession
    return stock(model, providers=[CPU]).run(outputs, feed)


def is_right(session, model, feed, outputs=None):
    pairs = zip(session.run(outputs, feed), on_cpu(model, feed, outputs), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4) for a, b in pairs)


def _with_rows(model, rows):
    loaded = onnx.load_from_string(model)
    loaded.graph.input[0].type.tensor_type.shape.dim[0].dim_value = rows
    return loaded.SerializeToString()
