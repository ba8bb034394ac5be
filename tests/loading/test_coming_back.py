"""A model is unloaded, or loaded again, only where it is known to come back the same."""

import contextlib
import mmap
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import ortrocm
from tests.differential.models import (
    WIDTH,
    convolution,
    save_with_external_weights,
    shift_matrix,
    shifting,
)
from tests.models import model
from tests.runs import assert_shifted, images, numbers, options_with, run
from tests.simulator import parts
from tests.simulator.hosts import MIB
from tests.support import AMD, CPU, amd_builds, builds, host

pytestmark = [host("radeon"), pytest.mark.usefixtures("under_stress")]
X = numbers(0.01)
on_migraphx = builds("migraphx", "plugin")


def crowd_out(session):
    """Has another model want the session's memory. Returns whether the session gave way."""
    other = ortrocm.InferenceSession(shifting(0))
    run(other, X)
    ortrocm.set_process_limit(session.memory_usage().held + 4 * MIB + other.memory_usage().held)
    for size in (1, 2, 3, 4):
        with contextlib.suppress(ortrocm.OutOfMemoryError):
            run(other, numbers(size))
    other.close()
    ortrocm.set_process_limit(None)
    return not session.loaded


def used(source, options=None, **keywords):
    session = ortrocm.InferenceSession(source, options, **keywords)
    run(session, X)
    return session


def with_noise(**attributes):
    """The noise is a second output, in a type that only the CPU draws, and so truly drawn here."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("Multinomial", ["odds"], ["noise"], sample_size=8, **attributes),
    ]
    odds = onnx.numpy_helper.from_array(np.ones((1, 1000), np.float32), "odds")
    whole = onnx.load_from_string(model(nodes, ["rows", WIDTH], [shift_matrix("w", 1), odds]))
    whole.graph.output.append(helper.make_tensor_value_info("noise", onnx.TensorProto.INT32, None))
    return whole.SerializeToString()


def draw(session, x=X):
    return session.run(None, {"x": x})[1].tolist()


@amd_builds
def test_a_plain_model_does_give_way():
    session = used(shifting(1))
    assert crowd_out(session)
    assert_shifted(run(session, X), X, 1)


def overwrite_as_tar_does(path, content):
    status = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    path.unlink()


@amd_builds
@pytest.mark.parametrize("when", ["before", "after"])
def test_times_prove_nothing(when, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(shifting(1))
    session = used(path)
    if when == "before":
        overwrite_as_tar_does(path, shifting(2))
        assert not crowd_out(session)
        assert_shifted(run(session, X), X, 1)
    else:
        assert crowd_out(session)
        overwrite_as_tar_does(path, shifting(2))
        with pytest.raises(ortrocm.OrtRocmError, match=r"model\.onnx has changed"):
            run(session, X)


@amd_builds
@pytest.mark.parametrize("written_back", [False, True])
def test_a_write_through_a_mapping_is_seen(written_back, tmp_path):
    """A write to a mapped page moves the file's times only if the page has been written back."""
    (path := tmp_path / "model.onnx").write_bytes(shifting(1))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[:] = shifting(1)
        session = used(path)
        session.unload()
        if written_back:
            content.flush()
        content[:] = shifting(2)
        with pytest.raises(ortrocm.OrtRocmError, match=r"model\.onnx has changed"):
            run(session, X)
        content[:] = shifting(1)
        assert_shifted(run(session, X), X, 1)


@amd_builds
def test_a_file_that_is_put_back_through_a_mapping_can_be_unloaded(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(shifting(1))
    session = used(path)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[:] = shifting(2)
        with pytest.raises(ortrocm.OrtRocmError, match=r"model\.onnx has changed"):
            session.unload()
        content[:] = shifting(1)
        session.unload()
        assert_shifted(run(session, X), X, 1)


@amd_builds
def test_a_touch_does_no_harm(tmp_path):
    session = used(save_with_external_weights(shifting(1), tmp_path / "model.onnx"))
    assert crowd_out(session)
    for file in tmp_path.iterdir():
        file.touch()
    assert_shifted(run(session, X), X, 1)


@builds("rocm")
@pytest.mark.parametrize("operator", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
def test_an_unseeded_random_operator_stays(operator):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["t"]),
        helper.make_node(operator, ["t"], ["y"]),
    ]
    session = used(model(nodes, ["rows", WIDTH], [shift_matrix("w", 1)]))
    assert not crowd_out(session)
    with pytest.raises(ortrocm.OrtRocmError, match="random numbers"):
        session.unload()


@builds("plugin")
@pytest.mark.parametrize("failure", ["key", "run_error", "compile_error"])
def test_random_numbers_go_on_after_a_failed_run(failure, driver):
    source = with_noise(seed=1.0)
    stock = onnxruntime.InferenceSession(source, providers=[CPU])
    expected = [draw(stock) for _ in range(4)]
    session = ortrocm.InferenceSession(source, require_gpu=True)
    assert draw(session) == expected[0]
    feed = {"x": X, "Failed to call function": X} if failure == "key" else {"x": X[:2]}
    setattr(driver, failure, 1)
    with pytest.raises(Exception, match="Failed to call function"):
        session.run(None, feed)
    setattr(driver, failure, 0)
    assert draw(session, X[:3]) in expected[1:3]  # the failed run may have drawn too


@amd_builds
@pytest.mark.parametrize("text", ["Failed to call function", "MIOPEN failure 7", "HIP failure 2"])
def test_no_text_makes_a_model_load_again(text, driver):
    session = used(shifting(1))
    uploaded = driver.bytes_to_device
    with pytest.raises(Exception, match=text):
        session.run(None, {"x": X, text: X})
    assert (session.loaded, driver.bytes_to_device) == (True, uploaded)


@builds("rocm")
def test_a_failed_search_leaves_no_wrong_answer_behind(driver):
    session = ortrocm.InferenceSession(convolution("Conv"))
    run(session, images(1))
    driver.search_error = 7
    with pytest.raises(Exception, match="MIOPEN failure"):
        run(session, images(3))
    driver.search_error = 0
    assert_shifted(run(session, images(3)), images(3))


@builds("rocm")
def test_a_needed_reload_never_starts_random_numbers_again():
    session = ortrocm.InferenceSession(with_noise(seed=1.0), memory_limit="30MiB")
    with pytest.raises(ortrocm.OutOfMemoryError):
        draw(session, numbers(20))
    draw(session)  # no number had been handed out, so none is repeated
    with pytest.raises(ortrocm.OutOfMemoryError, match="random numbers would start"):
        draw(session, numbers(20))
    with pytest.raises(ortrocm.OrtRocmError, match="random numbers would start"):
        draw(session)


@builds("rocm")
def test_a_custom_operator_keeps_its_state(tmp_path):
    library, source = tmp_path / "count.so", Path(__file__).with_name("counter_operator.cpp")
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", parts.prefix("onnxruntime-headers")]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["t"]),
        helper.make_node("Count", ["t"], ["y"], domain="test"),
    ]
    session = used(model(nodes, ["rows", WIDTH], [shift_matrix("w", 0)]), options)
    assert not crowd_out(session)
    with pytest.raises(ortrocm.OrtRocmError, match=r"operator test\.Count may keep state"):
        session.unload()
    assert_shifted(run(session, X), X + 1)


@builds("rocm")
def test_a_model_in_onnx_runtimes_own_format_stays(tmp_path):
    path = tmp_path / "model.ort"
    options = options_with(optimized_model_filepath=str(path))
    onnxruntime.InferenceSession(shifting(1), options, providers=[CPU])
    with pytest.raises(ortrocm.OrtRocmError, match="not in ONNX's own format"):
        used(path).unload()


@amd_builds
def test_an_option_that_is_not_listed_keeps_a_model_loaded(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(shifting(1))
    listed, unlisted = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    listed.add_session_config_entry("session.intra_op.allow_spinning", "0")
    used(path, listed).unload()
    key = "ep.context_enable" if AMD.startswith("ROCM") else "session.of_a_later_release"
    unlisted.add_session_config_entry(key, "1")
    session = used(path, unlisted)
    assert not crowd_out(session)
    with pytest.raises(ortrocm.OrtRocmError, match=f"its option {key} is not known"):
        session.unload()


@builds("rocm")
def test_a_needed_reload_does_not_write_the_ep_context_again(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(shifting(1))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    session = used(path, options, memory_limit="30MiB")
    with pytest.raises(ortrocm.OutOfMemoryError):
        run(session, numbers(20))
    assert_shifted(run(session, X), X, 1)


@amd_builds
def test_cancelling_later_loads_does_not_reach_a_session_that_is_made():
    options = onnxruntime.SessionOptions()
    session = used(shifting(1), options)
    session.unload()
    options.set_load_cancellation_flag(True)
    assert_shifted(run(session, X), X, 1)
    with pytest.raises(Exception, match="MODEL_LOAD_CANCELED"):
        onnxruntime.InferenceSession(shifting(1), options, providers=[CPU])


@builds("migraphx")
def test_the_environment_is_never_written(monkeypatch):
    def is_half(session):
        return session._sess.get_provider_options()[AMD]["migraphx_fp16_enable"] == "1"

    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    half = used(shifting(1))
    monkeypatch.delenv("ORT_MIGRAPHX_FP16_ENABLE")
    half.unload()
    with monkeypatch.context() as patch:
        for function in ("putenv", "unsetenv"):
            patch.setattr(os, function, lambda *arguments: pytest.fail(f"wrote {arguments}"))
        run(half, X)
    assert is_half(half)
    assert not is_half(used(shifting(1)))


@on_migraphx
def test_the_order_of_a_feed_is_no_change_of_shape(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["t"]),
        helper.make_node("Add", ["t", "b"], ["y"]),
    ]
    bias = helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [WIDTH])
    source = model(nodes, ["rows", WIDTH], [shift_matrix("w", 1)], [bias])
    session = ortrocm.InferenceSession(save_with_external_weights(source, tmp_path / "model.onnx"))
    feed = {"x": X, "b": np.zeros(WIDTH, np.float32)}
    session.run(None, feed)
    (tmp_path / "model.onnx.data").write_bytes(shift_matrix("w", 2).raw_data)
    assert_shifted(session.run(None, dict(reversed(feed.items())))[0], X, 1)
    with contextlib.suppress(ortrocm.OrtRocmError):  # a new shape would read the new weights
        assert_shifted(session.run(None, {**feed, "x": X[:2]})[0], X[:2], 1)
    assert_shifted(session.run(None, feed)[0], X, 1)


@builds("rocm", "migraphx", "plugin")
def test_bytes_reach_no_disk_when_their_external_weights_move(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(tmp_path)
    content = save_with_external_weights(shifting(1), tmp_path / "model.onnx").read_bytes()
    session = used(content)
    session.unload()
    (tmp_path / "model.onnx.data").unlink()
    assert_shifted(run(session, X), X, 1)
    on_disk = [p.name for p in temporary.rglob("*") if p.is_file() and not p.is_symlink()]
    assert on_disk == ["model.onnx.data"]
