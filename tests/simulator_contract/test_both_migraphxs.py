"""What the stand-in MIGraphX and the real one both do. The real one needs `--rocm7`."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from tests.models import chain, model, rows
from tests.simulator.driver import HANDLE_WORKSPACE
from tests.simulator.hosts import MIB
from tests.support import builds, host

from .answers import assert_answers_as_the_cpu, network, stock
from .programs import compiled, library

pytestmark = builds("migraphx")

# The kernel hands out blocks of this size, so a figure can be off by one.
BLOCK = 2 * MIB


def on_both(targets):
    """Tests of memory leave the twin out, since it holds weights on the host too."""
    stand_in = pytest.param(False, id="stand-in", marks=host("gfx1100"))
    real = pytest.param(True, id="real", marks=host("gfx1100", rocm7=targets))
    return pytest.mark.parametrize("real", [stand_in, real])


def start_hip():
    """Takes HIP's own memory, and loads rocBLAS's kernels, so that later figures leave both out."""
    stock(chain(1024)).run(None, rows(2, 1024))


def host_memory():
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@on_both("gpu")
def test_each_program_holds_its_own_weights_on_the_gpu_and_on_the_host(real, driver):
    start_hip()
    source, weights = chain(2048, 2, batch=2), 32 * MIB
    before, host_before = driver.gpu.held, host_memory()
    programs = [compiled(library(), source) for _ in range(3)]
    assert driver.gpu.held - before == pytest.approx(3 * weights, abs=BLOCK)
    on_gpu = 0 if real else 3 * weights  # The stand-in HIP's GPU is the process's own memory.
    assert host_memory() - host_before - on_gpu == pytest.approx(3 * weights, rel=0.25)
    for program in programs:
        library().migraphx_program_destroy(program)
    assert driver.gpu.held == pytest.approx(before, abs=BLOCK)
    assert host_memory() - host_before < weights


@on_both("gpu")
def test_each_program_holds_its_own_scratch(real, driver):
    start_hip()
    source, before = chain(8, 3, batch=2**19), driver.gpu.held
    for count in (1, 2):
        compiled(library(), source)
        scratch = 2 * 16 * MIB + BLOCK  # Two results are alive at once, and it asks for more.
        assert driver.gpu.held - before == pytest.approx(count * scratch, abs=BLOCK)


@on_both("gpu")
def test_each_program_takes_a_rocblas_workspace_when_it_first_multiplies(real, driver):
    start_hip()
    before = driver.gpu.held
    sessions = [stock(chain(8, 2, batch=4)) for _ in range(2)]
    sessions.append(stock(model([helper.make_node("Relu", ["x"], ["y"])], [4, 8])))
    assert driver.gpu.held - before < HANDLE_WORKSPACE / 2
    for session in 2 * sessions:
        session.run(None, rows())
    assert (driver.gpu.held - before) // HANDLE_WORKSPACE == 2


@on_both("both")
def test_answers_are_the_cpus_and_every_change_of_shape_compiles_again(real, driver):
    source = network(("MatMul", [(5, 7)], {}), ("Relu", [], {}), rank=2)
    assert_answers_as_the_cpu(source, (3, 5), (3, 5), (2, 5), (3, 5))
    assert (driver.compiles, driver.gpu.gemms) == (3, 4)


@on_both("both")
def test_a_saved_program_answers_after_it_is_loaded(real, driver, tmp_path):
    for _ in range(2):
        session = stock(chain(8, 2, batch=4), migraphx_model_cache_dir=str(tmp_path))
        np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
    assert (driver.compiles, driver.loads) == (1, 1)


@on_both("both")
def test_a_scalar_comes_back_with_one_axis(real):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [3])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [])
    weight = numpy_helper.from_array(np.float32([1, 2, 3]), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "dot", [x], [y])
    graph.initializer.append(weight)
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (product,) = stock(source.SerializeToString()).run(None, {"x": np.float32([1, 1, 2])})
    assert product.tolist() == [9]


@on_both("gpu")
def test_it_can_print_to_stdout_while_it_compiles(real, driver, capfd):
    stock(chain(8, batch=4))
    assert capfd.readouterr().out == ""
    # The real one prints when it tunes (src/targets/gpu/gemm_impl.cpp, MIGraphX 7.1.1).
    driver.compiler_prints = not real
    stock(chain(8, batch=4), migraphx_exhaustive_tune="1")
    assert capfd.readouterr().out.strip()


@on_both("gpu")
def test_a_failure_gives_its_reason_on_stderr_alone(real, capfd):
    session = stock(network(("MatMul", [(5, 7)], {}), rank=2))
    with pytest.raises((Fail, RuntimeException), match="Failed to call function") as caught:
        session.run(None, rows(3, 4))
    assert re.search(r"(?mi)^migraphx_\w+: Error: .*inner dimensions", capfd.readouterr().err)
    assert "inner dimensions" not in str(caught.value).lower()
