"""How long a session takes to create, beside stock. It is clock time, since a thread hashes."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper

import ortrocm
from benchmarks.timing import duration
from tests.models import minilm, model
from tests.support import AMD, CPU

ROUNDS, STUMPS = 25, 50_000


def tree_ensemble():
    """Its numbers are attributes, with a protobuf field for each, and not weights."""
    trees = np.arange(STUMPS)
    forest = helper.make_node(
        "TreeEnsembleRegressor",
        ["t"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=trees.repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * STUMPS,
        nodes_featureids=[0, 0, 0] * STUMPS,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * STUMPS,
        nodes_values=[0.5, 0.0, 0.0] * STUMPS,
        nodes_truenodeids=[1, 0, 0] * STUMPS,
        nodes_falsenodeids=[2, 0, 0] * STUMPS,
        target_treeids=trees.repeat(2).tolist(),
        target_nodeids=[1, 2] * STUMPS,
        target_ids=[0, 0] * STUMPS,
        target_weights=[1.0, 2.0] * STUMPS,
    )
    weight = helper.make_tensor("w", 1, [1, 1], [2.0])
    return model([helper.make_node("MatMul", ["x", "w"], ["t"]), forest], ["rows", 1], [weight])


def seconds_to_create(kind, path):
    start = time.perf_counter()
    session = kind(path, providers=[AMD, CPU])
    seconds = time.perf_counter() - start
    del session
    return seconds


def compare(name, path, target):
    kinds = (ortrocm.InferenceSession, onnxruntime.InferenceSession)
    rounds = [[seconds_to_create(kind, path) for kind in kinds] for _ in range(ROUNDS)]
    ours, stock = map(min, zip(*rounds, strict=True))
    verdict = f"{ours / stock:.2f}x; target {target}x{', MISSED' * (ours / stock > target)}"
    print(f"creating {name}: {duration(ours)}; stock: {duration(stock)}; {verdict}")


onnxruntime.set_default_logger_severity(3)
compare("MiniLM", minilm(), 1.15)
with tempfile.TemporaryDirectory() as folder:
    (path := Path(folder, "forest.onnx")).write_bytes(tree_ensemble())
    compare(f"{STUMPS:,} stumps", path, 1.2)
