"""The stand-in MIGraphX, under stock ONNX Runtime."""

import ctypes

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from tests.models import chain, model, rows
from tests.simulator.hosts import MIB
from tests.support import builds, host

from .answers import assert_answers_as_the_cpu, network, noise, stock
from .gpu import malloc
from .programs import compiled, library, new

pytestmark = [builds("migraphx"), host("radeon")]


@pytest.fixture(autouse=True)
def free_handles(driver):
    driver.handle_workspace = 0


@pytest.fixture
def migraphx():
    return library()


def test_answers_depend_on_the_weights_wherever_they_are_kept(tmp_path, driver):
    source = network(("MatMul", [(50, 70)], {}), ("Add", [(70,)], {}), ("Relu", [], {}), rank=2)
    assert_answers_as_the_cpu(source, (3, 50))
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(source), path, save_as_external_data=True, size_threshold=0)
    assert_answers_as_the_cpu(path, (3, 50))
    assert driver.gpu.gemms == 2


def test_a_loop_whose_body_the_provider_has_fused_is_refused(capfd):
    value = helper.make_tensor_value_info
    go, go_on = (value(name, TensorProto.BOOL, []) for name in ("go", "go_on"))
    before, after = (value(name, TensorProto.FLOAT, ["n", 4]) for name in ("before", "after"))
    steps = [
        helper.make_node("Identity", ["go"], ["go_on"]),
        helper.make_node("MatMul", ["before", "w"], ["after"]),
    ]
    inputs = [value("turn", TensorProto.INT64, []), go, before]
    body = helper.make_graph(steps, "body", inputs, [go_on, after])
    constants = {"turns": np.array(3), "always": np.array(True), "w": noise(4, 4)}
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    loop = helper.make_node("Loop", ["turns", "always", "x"], ["y"], body=body)
    with pytest.raises((Fail, RuntimeException), match="Failed to call function"):
        stock(model([loop], ["n", 4], weights)).run(None, rows(2, 4))
    assert "Unknown operator: MGXKernel" in capfd.readouterr().err


def test_what_it_cannot_compute_is_nan_and_says_so(capfd):
    session = stock(model([helper.make_node("Tanh", ["x"], ["y"])], ["n", 8]))
    y = session.run(None, rows(3))[0]
    assert y.shape == (3, 8)
    assert np.isnan(y).all()
    assert "cannot compute Tanh" in capfd.readouterr().err


def test_every_change_of_shape_compiles_again(driver):
    session = stock(chain())
    for count in (1, 1, 2, 1):
        session.run(None, rows(count))
    assert driver.compiles == 3


def test_a_program_takes_one_allocation_for_each_weight_and_one_for_scratch(migraphx, driver):
    program = compiled(migraphx, chain(1024, 5, batch=1024))
    scratch = 2 * 4 * MIB + 2 * MIB  # two results are alive at once, and it asks for a byte more
    assert (driver.gpu.allocations, driver.gpu.allocated) == (6, 5 * 4 * MIB + scratch)
    migraphx.migraphx_program_destroy(program)
    assert driver.gpu.allocated == 0


def test_a_program_takes_only_its_own_shape(migraphx, capfd):
    program = compiled(migraphx, chain(8, batch=2))

    def run(count):
        single, lengths, rank = 4, (ctypes.c_size_t * 2)(count, 8), ctypes.c_size_t(2)
        shape = new(migraphx.migraphx_shape_create, single, lengths, rank)
        given = new(migraphx.migraphx_program_parameters_create)
        for name in (b"x", b"main:#output_0"):
            argument = new(migraphx.migraphx_argument_create, shape, ctypes.c_void_p(malloc(MIB)))
            migraphx.migraphx_program_parameters_add(given, name, argument)
        out = ctypes.byref(ctypes.c_void_p())
        return migraphx.migraphx_program_run_async(out, program, given, None, b"")

    assert (run(2), run(3)) == (0, 4)
    assert "Incorrect shape" in capfd.readouterr().err


def test_it_spills_to_the_host_without_asking_what_is_free(driver):
    driver.mem_info_error = 1
    driver.occupy(compute=driver.gpu.total - 12 * MIB)
    session, feed = stock(chain(1024, 4, batch=1)), rows(1, 1024)
    assert driver.host_spills > 0
    driver.occupy(compute=0)
    np.testing.assert_array_equal(session.run(None, feed)[0], feed["x"])
    del session
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)


def test_a_failed_compile_gives_its_reason_on_stderr_alone(driver, capfd):
    session = stock(chain())
    driver.compile_error = 1
    with pytest.raises((Fail, RuntimeException), match="Failed to call function") as caught:
        session.run(None, rows())
    assert "told to fail" in capfd.readouterr().err
    assert "told to fail" not in str(caught.value)


def test_a_saved_program_keeps_its_weights_and_precision(tmp_path, driver):
    source, feed = network(("MatMul", [(8, 8)], {}), rank=2), {"x": noise(2, 8)}
    cache = {"migraphx_model_cache_dir": str(tmp_path)}
    half = stock(source, **cache, migraphx_fp16_enable="1").run(None, feed)[0]
    np.testing.assert_array_equal(stock(source, **cache).run(None, feed)[0], half)
    assert (driver.compiles, driver.loads) == (1, 1)
    full = stock(source).run(None, feed)[0]
    assert (half != full).any()
    np.testing.assert_array_equal(half, full.astype(np.float16))


def test_a_loaded_program_can_be_assigned_and_a_cut_file_is_refused(migraphx, tmp_path, driver):
    path = tmp_path / "program.mxr"
    program = compiled(migraphx, chain(1024, batch=1))
    assert migraphx.migraphx_save(program, bytes(path), None) == 0
    loaded = new(migraphx.migraphx_load, bytes(path), None)
    assert driver.gpu.allocated == 8 * MIB
    migraphx.migraphx_program_assign_to(program, loaded)
    migraphx.migraphx_program_destroy(loaded)
    assert driver.gpu.allocated == 4 * MIB
    path.write_bytes(path.read_bytes()[:-100])
    assert migraphx.migraphx_load(ctypes.byref(ctypes.c_void_p()), bytes(path), None) == 4


def test_it_lists_its_operators(migraphx):
    count = new(migraphx.migraphx_get_onnx_operators_size).value
    name_at = migraphx.migraphx_get_onnx_operator_name_at_index
    names = {ctypes.string_at(new(name_at, ctypes.c_size_t(index))) for index in range(count)}
    assert {b"MatMul", b"Conv", b"ConvTranspose", b"Relu", b"Add"} <= names
