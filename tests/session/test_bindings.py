"""A binding means the same after a reload, whatever has become of the objects that it was given."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import ortrocm
from tests.differential.models import loop, shifting
from tests.runs import assert_shifted, numbers
from tests.support import amd_builds, builds, host, sanitized

pytestmark = [host("radeon"), pytest.mark.usefixtures("under_stress")]


def run_to_gpu(session, binding, x):
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


@amd_builds
@sanitized
def test_values_and_shapes_are_those_of_the_time_of_binding():
    """What get_outputs returns is a reference to the binding's slot, which the next run refills."""
    encoder, decoder = (ortrocm.InferenceSession(shifting(n)) for n in (1, 2))
    encoding, by_value, by_pointer = (s.io_binding() for s in (encoder, decoder, decoder))
    first, second = numbers(0.01, seed=1), numbers(0.01, seed=2)
    encoded, shape = run_to_gpu(encoder, encoding, first), [1, first.shape[1]]
    by_value.bind_ortvalue_input("x", encoded)
    by_pointer.bind_input("x", "cuda", 0, np.float32, shape, encoded.data_ptr())
    shape[0] = 2
    run_to_gpu(encoder, encoding, second)

    decoder.unload()
    for binding, x in ((by_value, first), (by_pointer, first[:1])):
        binding.bind_output("y")
        decoder.run_with_iobinding(binding)
        assert_shifted(binding.copy_outputs_to_cpu()[0], x, 3)


@amd_builds
@sanitized
def test_an_output_that_is_fed_back_survives_a_reload():
    session, x = ortrocm.InferenceSession(shifting(1)), numbers(0.01)
    binding = session.io_binding()
    run_to_gpu(session, binding, x)
    for step in (2, 3):
        binding.bind_ortvalue_input("x", binding.get_outputs()[0])
        binding.clear_binding_outputs()
        binding.bind_output("y", "cuda")
        session.unload()
        session.run_with_iobinding(binding)
        assert_shifted(binding.copy_outputs_to_cpu()[0], x, step)


@builds("rocm")
def test_an_input_of_a_type_that_numpy_lacks_survives_a_reload():
    x, y = (helper.make_tensor_value_info(name, TensorProto.BFLOAT16, [4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "test", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = ortrocm.InferenceSession(model.SerializeToString())
    given, answer = np.arange(4, dtype=np.uint16), np.zeros(4, np.uint16)
    value = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(given, TensorProto.BFLOAT16)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", "cpu", 0, TensorProto.BFLOAT16, [4], answer.ctypes.data)
    session.unload()
    session.run_with_iobinding(binding)
    assert answer.tolist() == given.tolist()


@builds("rocm")
def test_a_model_stays_while_unloading_would_free_nothing_or_leave_a_pointer_dangling():
    in_arena = ortrocm.InferenceSession(loop())
    binding = in_arena.io_binding()
    run_to_gpu(in_arena, binding, numbers(0.01))
    reached_into = ortrocm.InferenceSession(shifting(1))
    _native_binding = onnxruntime.capi._pybind_state.SessionIOBinding(reached_into._sess)
    owners = [session._lifecycle.owner for session in (in_arena, reached_into)]
    assert [owner.unload_if_idle("a test") for owner in owners] == [False, False]
    with pytest.raises(ortrocm.OrtRocmError, match="_sess"):
        reached_into.unload()

    in_arena.unload()
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    in_arena.trim()
    assert (in_arena.loaded, in_arena.memory_usage().held) == (False, 0)
