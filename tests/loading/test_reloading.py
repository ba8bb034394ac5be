"""A session that has run short may load its model again. That must not show."""

import contextlib
import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ortrocm
from tests.differential.models import WIDTH, save_with_external_weights, shifting
from tests.models import blank_rows, model
from tests.runs import assert_shifted, leave_free, numbers, options_with, run
from tests.simulator.hosts import MIB
from tests.support import AMD, amd_builds, builds, host, in_threads

pytestmark = [host("radeon"), pytest.mark.usefixtures("under_stress")]


def run_short(session):
    """On MIGraphX the input fits, and it is the compile that fails."""
    with pytest.raises(ortrocm.OutOfMemoryError):
        run(session, numbers(24))


def limited(source, options=None):
    session = ortrocm.InferenceSession(source, options, memory_limit="44MiB")
    assert_shifted(run(session, numbers(0.1)), numbers(0.1), 1)
    return session


def assert_same_model_or_error_naming(name, session):
    try:
        with contextlib.suppress(ortrocm.OutOfMemoryError):
            run(session, numbers(24))
            pytest.fail("this run should not fit")
        answer = run(session, numbers(0.1))
    except ortrocm.OrtRocmError as error:
        answer = error
    if isinstance(answer, Exception):
        assert name in str(answer)
    else:
        assert_shifted(answer, numbers(0.1), 1)


def overwrite(old, new):
    old.write_bytes(new.read_bytes())


def overwrite_keeping_the_time(old, new):
    status = old.stat()
    overwrite(old, new)
    os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "replaced": lambda old, new: new.replace(old),
    "overwritten": overwrite,
    "backdated": overwrite_keeping_the_time,
    "deleted": lambda old, new: old.unlink(),
}


def two_releases(folder, external):
    """The paths of two models that differ only in their weights."""
    paths = [folder / release / "model.onnx" for release in ("old", "new")]
    for shift, path in enumerate(paths, 1):
        path.parent.mkdir()
        if external:
            save_with_external_weights(shifting(shift), path)
        else:
            path.write_bytes(shifting(shift))
    return paths


@amd_builds
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_changed_file_never_changes_the_weights(name, change, tmp_path):
    old, new = two_releases(tmp_path, external=name.endswith("data"))
    session = limited(old)
    CHANGES[change](old.with_name(name), new.with_name(name))
    assert_same_model_or_error_naming(name, session)


@amd_builds
@pytest.mark.parametrize("external", [False, True], ids=["one-file", "external"])
def test_a_relative_path_means_the_same_in_another_working_folder(external, tmp_path, monkeypatch):
    old, new = two_releases(tmp_path, external)
    monkeypatch.chdir(old.parent)
    session = limited(old.name)
    monkeypatch.chdir(new.parent)
    run_short(session)
    assert_shifted(run(session, numbers(0.1)), numbers(0.1), 1)


@amd_builds
@pytest.mark.parametrize("change", ["weights", "dimension", "output file"])
def test_options_that_are_changed_later_do_not_reach_the_session(change, tmp_path):
    path, _ = two_releases(tmp_path, external=False)
    options = onnxruntime.SessionOptions()
    session = limited(path, options)
    zeros = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((WIDTH, WIDTH), np.float32))
    if change == "weights":
        options.add_initializer("w0", zeros)
    elif change == "dimension":
        options.add_free_dimension_override_by_name("rows", 3)
    else:
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    assert_same_model_or_error_naming(path.name, session)
    assert not (tmp_path / "optimized.onnx").exists()


def on_gpu(x):
    """MIGraphX's wheel cannot make a GPU value from an array, but a stock session can."""
    session = onnxruntime.InferenceSession(shifting(0), providers=[AMD])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    (value,) = binding.get_outputs()
    value.session = session  # stock's binding has only a raw pointer to it
    return value


def bind(session, x, how):
    """Returns a binding, and a function that reads its output."""
    binding = session.io_binding()
    if how == "buffers":
        y = np.zeros_like(x)
        binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return binding, y.copy
    if how == "values":
        y = on_gpu(np.zeros_like(x))
        binding.values = on_gpu(x), y
        binding.bind_ortvalue_input("x", binding.values[0])
        binding.bind_ortvalue_output("y", y)
        return binding, y.numpy
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", how)
    return binding, lambda: binding.copy_outputs_to_cpu()[0]


bindings = pytest.mark.parametrize("how", ["cpu", "cuda", "buffers", "values"])


@amd_builds
@bindings
def test_a_binding_keeps_what_was_bound_when_another_run_is_refused(how):
    session, x = limited(shifting(1)), numbers(1)
    (used, read_used), (unused, read_unused) = (bind(session, x, how) for _ in range(2))
    session.run_with_iobinding(used)
    expected = x.copy()
    x[:] = 0  # binding has copied it to the GPU
    run_short(session)
    assert_shifted(read_used(), expected, 1)
    for binding, read in ((unused, read_unused), (used, read_used)):
        session.run_with_iobinding(binding)
        assert_shifted(read(), expected, 1)


@amd_builds
@bindings
def test_a_binding_whose_own_run_was_refused_runs_once_there_is_room(how, driver):
    session, x = ortrocm.InferenceSession(shifting(1, 2, 3)), numbers(8)
    binding, read = bind(session, x, how)
    leave_free(driver, 0)
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run_with_iobinding(binding)
    driver.occupy(compute=0)
    session.run_with_iobinding(binding)
    assert_shifted(read(), x, 6)


def hourglass(wide):
    """Its weights and activations dwarf its input, so the bytes copied in count its loads."""
    shapes = {"in": (WIDTH, wide), "middle": (wide, wide), "out": (wide, WIDTH)}
    weights = [numpy_helper.from_array(np.ones(s, np.float32), n) for n, s in shapes.items()]
    names = ["x", "a", "b", "y"]
    nodes = [
        helper.make_node("MatMul", [names[layer], weight], [names[layer + 1]])
        for layer, weight in enumerate(shapes)
    ]
    return model(nodes, ["rows", WIDTH], weights)


@builds("rocm")
@pytest.mark.parametrize("handle", [0, 32], ids=["free-handles", "real-handles"])
def test_threads_whose_runs_fit_alone_all_succeed_with_few_reloads(handle, driver):
    driver.skip_arithmetic, driver.gpu.gemm_us, driver.handle_workspace = 1, 2000, handle * MIB
    weights, feed = 16 * MIB, blank_rows(4096, WIDTH)  # a run needs 64 MiB more
    session = ortrocm.InferenceSession(hourglass(2048), memory_limit=(110 + 4 * handle) * MIB)
    driver.bytes_to_device = 0
    in_threads(lambda _: [session.run(None, feed) for _ in range(15)], 4)
    reloads = (driver.bytes_to_device - 60 * feed["x"].nbytes) // weights
    assert reloads <= 3


@builds("rocm")
@pytest.mark.parametrize("method", ["add_initializer", "add_external_initializers"])
def test_weights_in_the_options_are_never_read_again(method, tmp_path):
    """SessionOptions only point at them, and the program may have reused that memory."""
    old, _ = two_releases(tmp_path, external=True)
    weight = onnx.load(old).graph.initializer[0]
    array = numpy_helper.to_array(weight).copy()
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(array)
    if method == "add_initializer":
        options.add_initializer(weight.name, value)
    else:
        options.add_external_initializers([weight.name], [value])
    session = limited(old, options)
    array[:] = 0
    with pytest.raises(ortrocm.OutOfMemoryError, match="SessionOptions hold initializers"):
        run(session, numbers(24))
    with pytest.raises(ortrocm.OrtRocmError, match="SessionOptions hold initializers"):
        run(session, numbers(0.1))


@builds("rocm")
def test_a_reload_neither_writes_the_optimised_model_again_nor_needs_the_file(tmp_path):
    old, _ = two_releases(tmp_path, external=True)
    optimised = tmp_path / "optimised.onnx"
    session = limited(old, options_with(optimized_model_filepath=str(optimised)))
    optimised.unlink()
    shutil.rmtree(old.parent)
    for _ in range(2):
        run_short(session)
        assert_shifted(run(session, numbers(0.1)), numbers(0.1), 1)
    assert not optimised.exists()
