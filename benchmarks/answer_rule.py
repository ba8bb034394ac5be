"""How often the rule that compares answers raises a false alarm, and how many faults it catches.

No GPU is involved. The CPU provider plays a correct GPU, and a faulty one, on rewritten models.
"""

import argparse
import time
from collections import Counter, defaultdict

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

from benchmarks.workloads.random_networks import (
    FAMILIES,
    RandomGraph,
    detector,
    draw_feed,
    resnet18,
)
from ortrocm.model.graph import read_graph
from ortrocm.verification.rule import Rule, Verdict
from ortrocm.verification.sensitivity import trace
from ortrocm.verification.trial import MOST_INPUTS, SUSPECTS_TO_CONDEMN

FEEDS = 24
SMOOTH = "all but the detector"
HALVES = {
    "fp16": (TensorProto.FLOAT16, np.float16, 65504),
    "bf16": (TensorProto.BFLOAT16, ml_dtypes.bfloat16, 3e38),
}


def runner(model, *, optimised=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    names = [output.name for output in model.graph.output]
    return lambda feed: dict(zip(names, session.run(names, with_floats_as("f", feed)), strict=True))


def with_floats_as(dtype, feed):
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in feed.items()}


def float_results(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    values = (*inferred.value_info, *inferred.output)
    return sorted({v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT})


def rewritten(model, results, change, generator=None):
    """The model with `change(graph, name)` applied to each of these results."""
    g = RandomGraph(generator)
    g.names = (f"added {name}" for name in g.names)
    g.inputs, g.weights = list(model.graph.input), list(model.graph.initializer)
    for node in model.graph.node:
        g.nodes.append(copy := onnx.NodeProto.FromString(node.SerializeToString()))
        if (name := node.output[0]) in results:
            copy.output[0] = f"true {name}"
            g.Identity(change(g, copy.output[0]), name=name)
    return g.model(*(output.name for output in model.graph.output))


def in_half_precision(model, results, precision):
    """As MIGraphX converts: weights and results are clamped and rounded."""
    element, dtype, most = HALVES[precision]

    def rounded(g, x):
        return g.Cast(g.Cast(g.Clip(x, g.number(-most), g.number(most)), to=element), to=1)

    model = rewritten(model, results, rounded)
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(weight).clip(-most, most).astype(dtype).astype("f")
            weight.raw_data = values.tobytes()
    return model


def correct_gpus(model, results):
    """Each one's name, the precision that it was asked for, its model, and its inputs' type."""

    def noisy(g, x):
        return g.Mul(x, g.RandomNormalLike(x, mean=1.0, scale=1e-6, seed=float(len(g.nodes))))

    # These make the mask from whole numbers, which no machine rounds.
    exact = {node.output[0] for node in model.graph.node if node.op_type in ("Cast", "Sub")}
    results = set(results) - exact
    yield "no fusions", "fp32", model, "f"
    yield "noise of 1e-6 after each node", "fp32", rewritten(model, results, noisy), "f"
    yield "each node in bf16", "bf16", in_half_precision(model, results, "bf16"), "f"
    yield "each node in fp16", "fp16", (half := in_half_precision(model, results, "fp16")), "f"
    yield "the same, with inputs in fp16", "fp16", half, np.float16


def _shaped_as(g, x, other):
    return g.Reshape(x, g.Shape(other), allowzero=1)  # A detector may find nothing.


def _flat(change):
    """Makes a fault in a tensor's elements, in the order of its memory, one in the tensor."""
    return lambda g, x: _shaped_as(g, change(g, g.Reshape(x, g.constant([-1]))), x)


def _places(g, x):
    return g.Range(g.constant(0), g.Size(x), g.constant(1))


def _tail(g, x):
    """The last eighth is never written, as when a kernel is launched with too few blocks."""
    written = g.Less(g.Mul(_places(g, x), g.constant(8)), g.Mul(g.Size(x), g.constant(7)))
    return g.Where(written, x, g.number(0))


def _shifted(g, x):
    first, end = g.constant([1]), g.constant([1 << 40])
    return g.Concat(g.Slice(x, first, end), g.Slice(x, g.constant([0]), first), axis=0)


def _nan(g, x):
    return g.Where(g.Equal(_places(g, x), g.constant(0)), g.number(np.nan), x)


# Each spoils the result of one node, which is drawn at random.
FAULTS = {
    "zeros": lambda g, x: g.Mul(x, g.number(0)),
    "a flipped sign": lambda g, x: g.Neg(x),
    "a wrong scale": lambda g, x: g.Mul(x, g.number(g.pick(0.5, 2))),
    "noise of half its size": lambda g, x: g.Mul(x, g.RandomNormalLike(x, mean=1.0, scale=0.5)),
    "a wrong layout": lambda g, x: _shaped_as(g, g.Transpose(x), x),
    "an offset of one element": _flat(_shifted),
    "an unwritten tail": _flat(_tail),
    "one NaN": _flat(_nan),
}


def worst(rule, feed, gpu, cpu, run_on_cpu):
    return max(finding.verdict for finding in rule.judge(feed, gpu, cpu, run_on_cpu))


def moves(verdicts):
    """As a session would whose every input is a new program's first, which is the worst case."""
    suspects = 0
    for verdict in verdicts:
        suspects = 0 if verdict is Verdict.AGREES else suspects + (verdict is Verdict.SUSPECT)
        if verdict is Verdict.WRONG or suspects >= SUSPECTS_TO_CONDEMN:
            return True
    return False


def is_unchanged(gpu, cpu):
    return all(
        gpu[k].shape == v.shape and np.allclose(gpu[k], v, 1e-4, 1e-6) for k, v in cpu.items()
    )


def measure(family, generator, correct, faulty):
    model = family(RandomGraph(generator))
    results, graph = float_results(model), read_graph(model.SerializeToString())
    on_cpu = runner(model, optimised=True)
    feeds = [draw_feed(model, generator) for _ in range(FEEDS)]
    for name, precision, imitation, dtype in correct_gpus(model, results):
        rule, on_gpu = Rule(trace(graph, precision)), runner(imitation)
        given = (with_floats_as(dtype, feed) for feed in feeds)
        verdicts = [worst(rule, feed, on_gpu(feed), on_cpu(feed), on_cpu) for feed in given]
        correct[name].update(verdicts, moves=moves(verdicts), cases=len(verdicts))

    if (rule := Rule(trace(graph))).sensitivity.precision != "fp32":
        return
    feeds = (draw_feed(model, generator, plain=True) for _ in range(MOST_INPUTS))
    cases = [(feed, on_cpu(feed)) for feed in feeds]
    for name, fault in FAULTS.items():
        on_gpu = runner(rewritten(model, [generator.choice(results)], fault, generator))
        answers = [(feed, on_gpu(feed), cpu) for feed, cpu in cases]
        shown = [worst(rule, *each, on_cpu) for each in answers if not is_unchanged(*each[1:])]
        caught = sum(verdict >= Verdict.SUSPECT for verdict in shown)
        for row in (name, f"in {family.__name__}", "all", *[SMOOTH] * (family is not detector)):
            faulty[row].update(shown, cases=len(shown), caught=caught)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--models", type=int, default=25, help="of each family")
    arguments = parser.parse_args()
    correct, faulty = defaultdict(Counter), defaultdict(Counter)
    for number, family in enumerate([*FAMILIES * arguments.models, resnet18]):
        measure(family, np.random.default_rng([arguments.seed, number]), correct, faulty)

    correct["all"] = total = sum(correct.values(), Counter())
    print(f"{'a correct GPU':32} {'cases':>7} {'agree':>7} {'suspect':>7} {'moves':>7}")
    for name, row in correct.items():
        figures = row["cases"], row[Verdict.AGREES], row[Verdict.SUSPECT], row["moves"]
        print(f"{name:32}", *(f"{figure:7,}" for figure in figures))
    print(
        f"target: no move in 20,000{', MISSED' * (total['moves'] > 0 or total['cases'] < 20_000)}"
    )

    print(f"\n{'a fault in fp32':32} {'cases':>7} {'caught':>7} {'unclear':>7} {'passed':>7}")
    for name in (*FAULTS, *sorted(faulty.keys() - {*FAULTS, SMOOTH, "all"}), SMOOTH, "all"):
        row = faulty[name]
        figures = row["caught"], row[Verdict.UNCLEAR], row[Verdict.AGREES] + row[Verdict.UNTELLING]
        print(f"{name:32} {row['cases']:7,}", *(f"{n / row['cases']:7.1%}" for n in figures))
    print(f"target: 90% caught{', MISSED' * (row['caught'] < 0.9 * row['cases'])}")
    print(f"\nThis took {time.process_time():.0f} s of CPU time.")


if __name__ == "__main__":
    main()
