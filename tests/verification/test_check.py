"""The comparison of a session's first answers with the CPU's."""

import copy
import itertools
import os
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import ortrocm
from ortrocm import CpuFallbackWarning, InferenceSession, ProviderError
from ortrocm.loading import cpu_session
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.request import Run
from ortrocm.memory import host as host_memory
from ortrocm.model import files
from ortrocm.model.feeds import make_feed
from ortrocm.verification import judge
from ortrocm.verification.check import Reshaped
from tests.support import CPU, MIGRAPHX, ROCM, builds, host, in_threads

from .support import graph_of, is_right, layers, node, noise, on_cpu, on_migraphx

MODEL = layers()


@pytest.fixture
def cpu_runs(monkeypatch):
    """The feeds of the checks' runs on the CPU."""
    feeds, run_within = [], cpu_session.CpuSession.run_within

    def counting(self, seconds, run):
        feeds.append(run.feed)
        return run_within(self, seconds, run)

    monkeypatch.setattr(cpu_session.CpuSession, "run_within", counting)
    return feeds


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a model.onnx").write_bytes(MODEL)
    return tmp_path / "a model.onnx"


@on_migraphx
@host("radeon")
def test_one_agreement_ends_the_checks_of_a_shape_and_the_answer_is_the_gpus(driver, cpu_runs):
    driver.wrong_answers = 1  # This is within the rule, and tells the GPU's answer from the CPU's.
    session = InferenceSession(MODEL)
    for feed in (noise(0), noise(1), noise(2, rows=5), noise(3)):
        (answer,), (expected,) = session.run(None, feed), on_cpu(MODEL, feed)
        assert (answer - expected).min() > 0.009
    assert [len(feed["x"]) for feed in cpu_runs] == [4, 5]
    assert "answers: the first of each shape are compared with the CPU's" in str(session.plan)


@on_migraphx
@host("radeon")
def test_three_wrong_answers_move_the_session_and_none_reaches_the_caller(driver, path):
    driver.wrong_answers, driver.faulty_operator = 50, b"MatMul"
    session = InferenceSession(path, providers=[(MIGRAPHX, {"migraphx_fp16_enable": 0})])
    twin = copy.copy(session)
    for seed in (0, 0, 0, 1):  # The same input counts once.
        assert is_right(session, MODEL, noise(seed))
    assert "suspect for x=4x8" in str(session.plan)

    with pytest.warns(CpuFallbackWarning, match="answers wrongly on 3 inputs") as caught:
        assert is_right(session, MODEL, noise(2))
    (warning,) = caught
    assert warning.filename.endswith("support.py")
    command = f"ortrocm verify '{path}' --shape=x=4x8 --option="
    assert command in str(warning.message)
    assert (session.plan.provider, session.get_providers()) == (CPU, [CPU])
    assert session.get_outputs()[0].name == "y"

    with pytest.warns(CpuFallbackWarning):
        assert is_right(twin, MODEL, noise(3))
    twin.close()
    assert is_right(session, MODEL, noise(4))
    assert (session.memory_usage().held, driver.gpu.allocated) == (0, 0)


@on_migraphx
@host("radeon")
def test_wrong_answers_count_together_when_each_has_a_new_shape(driver):
    driver.wrong_answers = 50
    session = InferenceSession(MODEL)
    with pytest.warns(CpuFallbackWarning, match="save the model, and run"):
        assert all(is_right(session, MODEL, noise(rows, rows)) for rows in (2, 3, 4))


@builds("migraphx")
@host("radeon")
def test_another_shape_condemns_at_once():
    # The stand-in lacks Concat, and then gives an output its declared shape.
    declared = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 8])
    model = graph_of([node("Concat", ["x", "x"], ["y"], axis=0)], noise(), [declared])
    with pytest.warns(CpuFallbackWarning, match=r"float32\[4, 8\] on the GPU and float32\[8, 8\]"):
        assert is_right(InferenceSession(model), model, noise())


@on_migraphx
@host("radeon")
def test_threads_that_race_the_check_get_right_answers_and_one_warning(driver, cpu_runs):
    def race(session):
        gate = threading.Barrier(8)

        def work(thread):
            gate.wait()
            return all(is_right(session, MODEL, noise(8 * turn + thread)) for turn in range(3))

        return all(in_threads(work, 8))

    assert race(InferenceSession(MODEL))
    assert len(cpu_runs) == 1
    driver.wrong_answers = 50
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert race(InferenceSession(layers()))
    assert [each.category for each in caught] == [CpuFallbackWarning]


@on_migraphx
@host("radeon")
def test_a_pass_is_stored_only_for_a_real_and_telling_input(driver, path, cpu_runs):
    def checks(feed=None, outputs=None, **keywords):
        cpu_runs.clear()
        with InferenceSession(path, **keywords) as session:
            session.run(outputs, feed or make_feed({"x": [4, 8]}, session.get_inputs()))
        return len(cpu_runs)

    assert checks(noise(), verify=False) == 0  # This leaves an entry as earlier releases wrote it.
    assert checks({"x": np.ones((4, 8), np.float32)}) == checks() == 1
    assert (checks(noise()), checks(noise(1)), driver.compiles) == (1, 0, 1)
    (passed,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.passed")
    assert passed.with_name("program.mxr").exists()

    assert checks(noise(rows=5)) == 1
    assert checks(noise(), providers=[(MIGRAPHX, {"migraphx_fp16_enable": 1})]) == 1
    path.write_bytes(layers(5))
    assert checks(noise()) == 1


@on_migraphx
@host("radeon")
def test_a_pass_on_some_outputs_says_nothing_of_the_others(driver):
    nodes = [node("Relu", ["x"], ["y"]), node("Sinh", ["x"], ["z"])]
    model = graph_of(nodes, noise(), ["y", "z"])
    driver.wrong_answers, driver.faulty_operator = 50, b"Sinh"
    session = InferenceSession(model)
    assert is_right(session, model, noise(), ["y"])
    assert is_right(session, model, noise(), ["z"])


@on_migraphx
@host("radeon")
def test_a_warm_up_on_zeros_costs_one_check_and_hides_nothing(driver, cpu_runs):
    session, zeros = InferenceSession(MODEL), {"x": np.zeros((4, 8), np.float32)}
    for _ in range(20):
        session.run(None, zeros)
    assert len(cpu_runs) == 1
    assert "cannot judge x=4x8, since the output 'y' is the same, but" in str(session.plan)
    driver.wrong_answers = 50
    assert is_right(session, MODEL, noise())

    driver.wrong_answers, session = 0, InferenceSession(MODEL)
    cpu_runs.clear()
    for level in range(10):
        session.run(None, {"x": zeros["x"] + level})
    assert len(cpu_runs) == 6


@on_migraphx
@host("radeon")
def test_ort_values_and_run_async_are_checked_but_a_binding_is_not(driver):
    driver.wrong_answers = 50
    session, (expected,) = InferenceSession(MODEL), on_cpu(MODEL, noise())
    value = onnxruntime.OrtValue.ortvalue_from_numpy(noise()["x"])
    np.testing.assert_allclose(session.run_with_ort_values(None, {"x": value})[0].numpy(), expected)
    np.testing.assert_allclose(session.run(None, {"x": noise()["x"].tolist()})[0], expected)
    answers, done = [], threading.Event()
    session.run_async(None, noise(), lambda got, *_: (answers.extend(got), done.set()), None)
    assert done.wait(60)
    np.testing.assert_allclose(answers[0], expected)

    session.io_binding()
    assert "not checked in runs through an IOBinding" in str(session.plan)
    with pytest.raises(ProviderError, match="has made an IOBinding cannot move"):
        [session.run(None, noise(seed)) for seed in (1, 2)]


@on_migraphx
@host("radeon")
def test_the_gpu_may_run_another_feed_than_the_callers(cpu_runs):
    session, feed = InferenceSession(MODEL), noise(rows=3)
    longer = {"x": np.pad(feed["x"], ((0, 5), (0, 0)))}
    run, padded = (Run(LoadedModel.run, None, each, None) for each in (feed, longer))
    reshaped, lifecycle = (
        Reshaped(padded, lambda outputs: [outputs[0][:3]], ("n",)),
        session._lifecycle,
    )
    for _ in range(2):
        answer = lifecycle.owner.steps.check.run(lifecycle.call, run, reshaped)
        np.testing.assert_allclose(answer[0], on_cpu(MODEL, feed)[0], atol=1e-5)
    assert [each["x"].shape for each in cpu_runs] == [(3, 8)]


@on_migraphx
@host("radeon")
def test_it_can_be_turned_off(driver, monkeypatch):
    driver.wrong_answers = 50
    session = InferenceSession(MODEL, verify=False)
    assert not is_right(session, MODEL, noise())
    assert "answers: not checked, because verify is off" in str(session.plan)
    with ortrocm.SessionPool(MODEL, verify=False) as pool:
        assert not is_right(pool, MODEL, noise())
    monkeypatch.setenv("ORTROCM_VERIFY", "0")
    assert not is_right(InferenceSession(MODEL), MODEL, noise())
    assert is_right(InferenceSession(MODEL, verify=True), MODEL, noise())


def test_a_bad_setting_is_refused():
    with pytest.raises(ValueError, match="verify='often' is neither true nor false"):
        InferenceSession(MODEL, providers=[CPU], verify="often")


@builds("rocm")
@host("radeon")
def test_the_rocm_provider_is_checked_on_request(cpu_runs):
    # The simulator skips that provider's own kernels, such as Relu's, so the answer is wrong.
    model = layers(then=[node("Relu", ["t"], ["y"])])
    assert not is_right(InferenceSession(model), model, noise())
    assert is_right(sound := InferenceSession(MODEL, verify=True), MODEL, noise())
    assert (sound.plan.provider, len(cpu_runs)) == (ROCM, 1)
    session = InferenceSession(model, verify=True)
    with pytest.warns(CpuFallbackWarning, match=f"{ROCM} answers wrongly"):
        assert all(is_right(session, model, noise(seed)) for seed in range(3))


@on_migraphx
@host("radeon")
def test_a_scalar_gets_its_shape_unless_the_program_has_named_migraphx(tmp_path):
    feed = {"x": noise()["x"][0]}
    declared = helper.make_tensor_value_info("y", TensorProto.FLOAT, [])

    def shapes(output, **keywords):
        (tmp_path / "m.onnx").write_bytes(
            graph_of([node("MatMul", ["x", "x"], ["y"])], feed, [output])
        )
        session = InferenceSession(tmp_path / "m.onnx", require_gpu=True, **keywords)
        value = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(feed["x"])}
        answers = [session.run(None, feed)[0] for _ in range(2)]
        answers.append(session.run_with_ort_values(None, value)[0].numpy())
        assert all(answer.item() == pytest.approx(feed["x"] @ feed["x"]) for answer in answers)
        return {answer.shape for answer in answers}

    assert shapes(declared, providers=[MIGRAPHX]) == shapes("y", providers=[MIGRAPHX]) == {(1,)}
    assert shapes(declared, verify=False) == {()}
    for _ in ("checked", "after a restart"):
        assert shapes(declared) == shapes("y") == {()}


@builds("migraphx")
@host("radeon")
def test_the_check_is_bounded_in_time_and_follows_terminate(driver, monkeypatch):
    # The stand-in lacks Sin, so it computes nothing and is done at once. The CPU needs a minute.
    feed = noise(rows=1 << 19)
    names = ["x", *(f"t{index}" for index in range(3000)), "y"]
    model = graph_of([node("Sin", [a], [b]) for a, b in itertools.pairwise(names)], feed)
    options = onnxruntime.RunOptions()
    threading.Timer(1, setattr, (options, "terminate", True)).start()
    session, start = InferenceSession(model), time.process_time()
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, feed, options)

    monkeypatch.setattr(judge, "LONGEST_RUN", 0.05)
    session.run(None, feed)
    assert "because the CPU takes more than 0.05 s" in str(session.plan)
    session.run(None, noise(rows=1 + (1 << 19)))
    assert "an input that was no larger" in str(session.plan)
    assert time.process_time() - start < 15

    monkeypatch.setattr(judge, "ALLOWANCE", -1000)
    session.run(None, noise())
    assert "this session's checks have taken" in str(session.plan)


@builds("migraphx")
@host("radeon")
def test_the_check_is_bounded_in_host_memory(monkeypatch):
    def plan_after(model, spare):
        monkeypatch.setattr(host_memory, "spare_bytes", lambda: spare)
        session = InferenceSession(model)
        session.run(None, feed)
        return str(session.plan)

    feed = noise(rows=1 << 17)  # 4 MiB
    assert "to load the model, and the host can spare" in plan_after(MODEL, 100)
    names = ["x", *(f"t{index}" for index in range(100))]  # The Sum needs them all at once.
    nodes = [node("Sin", [a], [b]) for a, b in itertools.pairwise(names)]
    hungry = graph_of([*nodes, node("Sum", names, ["y"])], feed)
    assert "more than the 16 MiB that the host can spare" in plan_after(hungry, 16 << 20)


@on_migraphx
@host("radeon")
def test_the_cpu_session_writes_no_file_and_goes_when_idle(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_session, "TRIM_AFTER", 0.2)
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(MODEL, options)
    cpu, loaded, load = session._lifecycle.owner.cpu, [], cpu_session.load_on_cpu
    monkeypatch.setattr(cpu_session, "load_on_cpu", lambda *a: loaded.append(1) or load(*a))
    session.run(None, noise())
    deadline = time.monotonic() + 60
    while cpu._model:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (loaded, len(list(tmp_path.iterdir()))) == ([1], 1)


@on_migraphx
@host("radeon")
def test_a_model_that_has_changed_on_disk_is_not_compared(path):
    session = InferenceSession(path)
    with path.open("r+b") as file:
        file.write(layers(sinh_at=1).ljust(len(MODEL)))
    assert is_right(session, MODEL, noise())
    assert "the model cannot be loaded again" in str(session.plan)


@builds("plugin")  # It leaves the random operator to the CPU.
@host("radeon")
def test_seeded_random_numbers_go_on_as_on_stock(driver):
    chance = node("RandomNormalLike", ["t"], ["r"], seed=1.0)
    model = layers(then=[chance, node("Add", ["t", "r"], ["y"])])
    session, stock = InferenceSession(model), InferenceSession(model, providers=[CPU])
    for feed in (noise(0), noise(1), noise(2, rows=5)):
        np.testing.assert_allclose(session.run(None, feed)[0], stock.run(None, feed)[0], atol=1e-5)
    driver.run_error = 1
    with pytest.raises(Exception, match="Failed to call function"):  # A move would repeat them.
        session.run(None, noise())


@on_migraphx
@host("radeon")
def test_two_inputs_that_trade_shapes_are_another_program(driver):
    wide, narrow = noise()["x"], noise(rows=1)["x"]
    model = onnx.load_from_string(
        graph_of([node("Add", ["x", "z"], ["y"])], {"x": wide, "z": wide})
    )
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "m"
    session = InferenceSession(source := model.SerializeToString())
    assert all(is_right(session, source, {"x": wide, "z": narrow}) for _ in range(3))
    driver.wrong_answers = 50
    assert is_right(session, source, {"z": wide, "x": narrow})


@builds("plugin")  # It leaves the TopK to the CPU, and the stand-in MIGraphX computes the rest.
@host("radeon")
def test_a_fault_behind_a_discontinuous_operator_moves_the_session(driver):
    two = node("Constant", [], ["two"], value_ints=[2])
    model = layers(then=[two, node("TopK", ["t", "two"], ["y", "places"])])
    driver.wrong_answers, session = 50, InferenceSession(model)
    with pytest.warns(CpuFallbackWarning, match="with no sign of a tie"):
        assert all(is_right(session, model, noise(seed)) for seed in range(10))


@on_migraphx
@host("radeon")
def test_an_input_that_is_known_to_get_another_answer_gets_the_cpus_again(driver, cpu_runs):
    driver.wrong_answers, ones = 50, {"x": np.ones((4, 8), np.float32)}
    session = InferenceSession(MODEL)
    assert all(is_right(session, MODEL, ones) for _ in range(10))
    assert len(cpu_runs) == 1  # The repeats are not checks, and leave the time for those alone.
    named = InferenceSession(MODEL, providers=[MIGRAPHX])
    assert [is_right(named, MODEL, ones) for _ in range(2)] == [True, False]  # As on stock.


def bfloat16():
    value = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([1, 2]), 16)
    return helper.make_tensor_value_info("odd", TensorProto.BFLOAT16, [2]), value


def sequence():
    split = InferenceSession(
        graph_of([node("SplitToSequence", ["x"], ["y"])], noise()), None, [CPU]
    )
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(noise()["x"])}
    (value,) = split.run_with_ort_values(None, feed)
    return helper.make_tensor_sequence_value_info("odd", TensorProto.FLOAT, None), value


@on_migraphx
@host("radeon")
@pytest.mark.parametrize("make", [bfloat16, sequence])
def test_a_value_that_numpy_cannot_hold_leaves_the_others_to_be_checked(make, driver):
    model, (declared, value) = onnx.load_from_string(MODEL), make()
    model.graph.input.append(declared)
    driver.wrong_answers, session = 50, InferenceSession(source := model.SerializeToString())
    assert is_right(session, source, {**noise(), "odd": value})


@builds("plugin")  # It leaves the sequence to the CPU.
@host("radeon")
def test_and_so_does_such_an_output(driver):
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("SplitToSequence", ["y"], ["rows"])]
    model = graph_of(nodes, noise(), ("y", "rows"), w=noise(rows=8)["x"])
    driver.wrong_answers, session = 50, InferenceSession(model)
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(noise()["x"])}
    answer = session.run_with_ort_values(None, feed)[0].numpy()
    np.testing.assert_allclose(answer, on_cpu(model, noise())[0], atol=1e-4)


@on_migraphx
@host("radeon")
def test_a_sparse_input_is_not_taken_for_the_warm_up_on_zeros(driver):
    feed = {"x": np.zeros((1, 30_000), np.float32)}
    model = graph_of([node("MatMul", ["x", "w"], ["y"])], feed, w=noise(rows=30_000)["x"])
    session = InferenceSession(model)
    session.run(None, feed)
    driver.wrong_answers, feed["x"][0, 1] = 50, 1  # As a fault that zeros hide.
    assert is_right(session, model, feed)


@on_migraphx
@host("radeon")
def test_a_changed_file_is_not_read_again_for_each_run(driver, path, monkeypatch):
    driver.wrong_answers, session = 50, InferenceSession(path)
    session.run(None, ones := {"x": np.ones((4, 8), np.float32)})
    session._lifecycle.owner.cpu.drop()  # As after an idle time.
    path.write_bytes(MODEL[::-1])
    readings, reading = [], files.Reading
    monkeypatch.setattr(files, "Reading", lambda paths: readings.append(paths) or reading(paths))
    for _ in range(20):
        session.run(None, ones)
    assert len(readings) <= 2  # By its path, and by its descriptor.
