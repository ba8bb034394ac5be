"""ORT_LOAD_CONFIG_FROM_MODEL=1 replaces a session's options with those in its model."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import ortrocm
from tests.models import chain, rows
from tests.simulator.build import stand_ins
from tests.support import CPU, builds, host

pytestmark = [
    builds("rocm", "migraphx", "plugin"),
    host("radeon", env={"ORT_LOAD_CONFIG_FROM_MODEL": "1"}),
]


def configured(**options):
    model = onnx.load_from_string(chain())
    model.metadata_props.add(key="ort_config", value=json.dumps({"session_options": options}))
    return model.SerializeToString()


def seen(session):
    options = session.get_session_options()
    threads = options.intra_op_num_threads, options.inter_op_num_threads
    return threads, options.graph_optimization_level, session.get_inputs()[0].shape


def test_the_models_options_hold_as_on_stock_and_the_session_is_managed(driver):
    model = configured(intra_op_num_threads=3, graph_optimization_level=1)
    callers = onnxruntime.SessionOptions()
    callers.inter_op_num_threads = 5
    callers.add_free_dimension_override_by_name("batch", 4)
    expected = seen(onnxruntime.InferenceSession(model, callers, [CPU]))
    assert expected[0] == (3, 0)
    for options in (None, callers):
        session = ortrocm.InferenceSession(model, options, memory_limit="1GiB", require_gpu=True)
        assert session.plan.enforced
        assert "allocator: ortrocm" in str(session.plan)
        for _ in range(2):
            np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
            assert seen(session) == expected
            session.unload()
    assert driver.gpu.gemms == 4

    parallel = ortrocm.InferenceSession(configured(execution_mode=1))
    assert "ORT_PARALLEL" in str(parallel.plan)
    with pytest.raises(Exception, match="intra_op_num_threads option in the model file must be"):
        ortrocm.InferenceSession(configured(intra_op_num_threads="many"))

    callers.register_custom_ops_library(str(stand_ins() / "libep_fail.so"))
    assert seen(ortrocm.InferenceSession(model, callers))[:2] == expected[:2]
