"""What the check of answers adds to a run once its program has passed, in the caller's CPU time."""

import functools
import statistics

import onnxruntime
from onnx import TensorProto, helper

import ortrocm
from benchmarks.timing import cpu_seconds_by_round, duration
from tests.models import chain, model, rows
from tests.simulator.driver import Driver

TARGET, PAIRS = 1.02, 5
SECOND = helper.make_tensor_value_info("z", TensorProto.FLOAT, ["one or batch", 8])
SUM = model([helper.make_node("Add", ["x", "z"], ["y"])], ["batch", 8], inputs=[SECOND])

onnxruntime.set_default_logger_severity(3)
driver = Driver.attach()
for name, source, outputs, feed in (
    ("one node", chain(), None, rows()),
    ("the same, with its output named", chain(), ["y"], rows()),
    ("two inputs", SUM, None, {**rows(), "z": rows()["x"]}),
    ("two inputs of different shapes", SUM, None, {**rows(), "z": rows(1)["x"]}),
    ("ten nodes, 64 KiB in and out", chain(256, 10), None, rows(64, 256)),
):
    # Two like sessions differ by about 1%, with where their memory lies, so there are several.
    sessions = [ortrocm.InferenceSession(source, verify=verify) for verify in (True, False) * PAIRS]
    runs = [functools.partial(session.run, outputs, feed) for session in sessions]
    driver.skip_arithmetic = 0
    for run in runs:
        run()
    assert str(sessions[0].plan).endswith("are compared with the CPU's"), "it has not passed"
    driver.skip_arithmetic = 1  # A GPU's own time would only lower the ratio.
    rounds = cpu_seconds_by_round(*runs, calls=20, rounds=201)
    pairs = [(statistics.mean(each[::2]), statistics.mean(each[1::2])) for each in rounds]
    checked, unchecked = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(on / off for on, off in pairs)
    print(
        f"{name}: {duration(checked)}; verify=False: {duration(unchecked)}; {ratio:.3f}x; "
        f"target {TARGET}x{', MISSED' * (ratio > TARGET)}"
    )
