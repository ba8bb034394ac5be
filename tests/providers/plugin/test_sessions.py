"""AMD's plugin under stock ONNX Runtime is managed like any provider."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import ortrocm
from ortrocm import installation
from ortrocm.hardware import libraries
from ortrocm.sizes import GIB, MIB
from tests.differential import models
from tests.models import chain, mebibytes, model, rows
from tests.simulator.plugin import stock
from tests.support import CPU, CUDA, MIGRAPHX, ROCM, builds, host, in_forked_child, in_threads

pytestmark = builds("plugin")


@pytest.fixture(autouse=True)
def quiet():
    onnxruntime.set_default_logger_severity(4)


def assert_runs_on(node, session, driver):
    before = [gpu.gemms for gpu in driver.gpus]
    np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
    assert [n for n, gpu in enumerate(driver.gpus) if gpu.gemms > before[n]] == [node]


@host("radeon")
def test_every_request_for_a_gpu_gets_the_plugin(driver):
    for providers in (None, [MIGRAPHX], [ROCM, CPU], [CUDA, CPU], ["migraphx"]):
        session = ortrocm.InferenceSession(chain(), providers=providers)
        assert session.get_providers() == [session.plan.provider, CPU] == [MIGRAPHX, CPU]
        assert_runs_on(0, session, driver)
    assert not session.get_session_options().has_providers()
    session.set_providers([CPU])
    assert (session.get_providers(), driver.allocated) == ([CPU], [0])
    session.set_providers([MIGRAPHX])
    assert_runs_on(0, session, driver)


@host("radeon", hip=False)
def test_migraphx_and_its_hip_are_found_with_no_loader_path(driver):
    assert not os.environ["LD_LIBRARY_PATH"]
    found = installation.plugin()
    assert (found.library.parent.name, found.migraphx.parent.name) == (
        "onnxruntime_ep_migraphx",
        "migraphx_libs",
    )
    assert ortrocm.memory_info().source == "hip"
    assert_runs_on(0, ortrocm.InferenceSession(chain(), require_gpu=True), driver)
    assert [Path(path).parent.name for path in libraries.loaded(libraries.HIP)] == ["migraphx_libs"]


@host("radeon")
def test_a_plugin_that_cannot_be_loaded_says_why(monkeypatch):
    monkeypatch.setattr(installation, "plugin_prerequisites", list)
    cause = r"plugin cannot be loaded: .*libonnxruntime\.so\.1.*migraphx-libs"
    with pytest.warns(ortrocm.CpuFallbackWarning, match=cause):
        assert ortrocm.InferenceSession(chain()).get_providers() == [CPU]
    with pytest.raises(ortrocm.ProviderError, match=cause):
        ortrocm.InferenceSession(chain(), require_gpu=True)


@host("radeon")
def test_nothing_starts_hip_before_a_gpu_session(driver):
    ortrocm.patch()
    assert onnxruntime.get_available_providers()[0] == MIGRAPHX
    ortrocm.InferenceSession(chain(), providers=[CPU]).run(None, rows())
    assert driver.starts == 0
    assert in_forked_child(lambda: ortrocm.InferenceSession(chain()).plan.provider) == MIGRAPHX


@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "3,2,0"})
def test_only_the_chosen_gpu_is_touched(driver):
    for device in (1, "0000:83:00.0"):
        with ortrocm.InferenceSession(chain(), device=device) as session:
            in_threads(lambda thread: session.run(None, rows(1000 * (thread + 1))), 2)
            assert_runs_on(2, session, driver)
            assert session.plan.memory.total == 16 * GIB
    assert [gpu.peak > 0 for gpu in driver.gpus[:4]] == [False, False, True, False]


@host("partitioned_mi300")
def test_a_gpu_that_the_plugin_does_not_list_is_named(driver):
    assert_runs_on(0, ortrocm.InferenceSession(chain()), driver)
    with pytest.raises(ortrocm.ProviderError, match=r"and not GPU 5 .*ortrocm run --device"):
        ortrocm.InferenceSession(chain(), device=5, require_gpu=True)


def assert_limited(session, gpu):
    """For a session of `chain(256, 2)` with a limit of 100 MiB."""
    assert (session.plan.limit, session.plan.enforced) == (100 * MIB, True)
    session.run(None, mebibytes(20))
    assert 60 * MIB <= session.memory_usage().held == gpu.allocated
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(40))
    session.run(None, mebibytes(20))
    assert gpu.allocated_peak <= 100 * MIB
    session.close()
    assert gpu.allocated == 0


@host("radeon")
def test_a_limit_holds_with_either_allocator(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    providers = [(MIGRAPHX, {"migraphx_mem_limit": 100 * MIB})]  # the plugin would refuse it
    assert_limited(ortrocm.InferenceSession(chain(256, 2), providers=providers), driver.gpu)
    session = ortrocm.InferenceSession(chain(256, 2), None, providers, allocator="onnxruntime")
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(40))
    session.run(None, mebibytes(20))
    session.trim()
    assert driver.gpu.allocated_peak <= 100 * MIB
    assert not driver.host_spills


@host("two_radeons")
@pytest.mark.parametrize("name", [MIGRAPHX, "migraphx"])
def test_a_plugin_that_the_program_attached_obeys_a_limit(name, driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    options = stock.attached(name=name, device=1, exhaustive_tune="1")
    session = ortrocm.InferenceSession(chain(256, 2), options, memory_limit="100MiB")
    assert (session.plan.provider, session.plan.device.index) == (name, 1)
    assert session.get_provider_options()[name]["exhaustive_tune"] == "1"
    assert_limited(session, driver.gpus[1])
    assert driver.gpus[0].allocated_peak == 0  # on stock the weights go there

    driver.skip_arithmetic = 0
    with pytest.warns(RuntimeWarning, match="device=0 cannot be applied.*GPU 1 attached"):
        session = ortrocm.InferenceSession(chain(), options, device=0)
    assert_runs_on(1, session, driver)
    session = ortrocm.InferenceSession(chain(), options, [CUDA])
    assert_runs_on(1, session, driver)
    assert_runs_on(0, ortrocm.InferenceSession(chain(), providers=[ROCM]), driver)


@host("two_radeons")
def test_bindings_and_values_take_the_usual_names(driver):
    session, x = ortrocm.InferenceSession(chain(), device=1), rows()["x"]
    for name in (("cuda", 1), ("gpu", 1), ("gpu", 1, 0x1002)):
        value = onnxruntime.OrtValue.ortvalue_from_numpy(x, *name)
        binding = session.io_binding()
        binding.bind_input("x", *name[:2], np.float32, x.shape, value.data_ptr())
        binding.bind_output("y", *name[:2])
        driver.bytes_to_host = 0
        session.run_with_iobinding(binding)
        assert driver.bytes_to_host == 0
        np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), x)
    binding.bind_cpu_input("x", x + 1)
    session.unload()
    assert driver.allocated[1] <= 4 * MIB  # the two values, and not MIGraphX's program
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], x + 1)
    assert driver.held[0] == 0


@host("radeon")
def test_a_failed_compile_is_an_error_where_the_gpu_is_required(driver):
    driver.compile_error = 1
    with pytest.raises(ortrocm.ProviderError, match="told to fail this compile"):
        ortrocm.InferenceSession(chain(batch=4), require_gpu=True)
    session = ortrocm.InferenceSession(chain(), require_gpu=True)
    with pytest.raises(ortrocm.ProviderError, match="told to fail this compile"):
        session.run(None, rows())
    driver.compile_error = 0
    assert_runs_on(0, session, driver)


@host("radeon")
def test_options_are_translated_or_refused(caplog):
    def reported(provider, **options):
        session = ortrocm.InferenceSession(chain(), providers=[(provider, options)])
        return session.get_provider_options()[MIGRAPHX]

    given = reported(MIGRAPHX, fp16_enable=1)
    assert given == reported(MIGRAPHX, **given) == {"device_id": "0", "fp16_enable": "1"}
    assert reported(MIGRAPHX, migraphx_fp16_enable=1)["migraphx_fp16_enable"] == "1"
    assert not caplog.messages
    assert reported(ROCM, arena_extend_strategy="kSameAsRequested") == {"device_id": "0"}
    assert "arena_extend_strategy is dropped" in caplog.text
    with pytest.raises(ValueError, match=r"no option 'fp16_enabled'\. Did you mean 'fp16_enable'"):
        reported(MIGRAPHX, fp16_enabled=1)
    with pytest.raises(ValueError, match="cannot read fp16_enable='maybe'"):
        reported(MIGRAPHX, fp16_enable="maybe")


@host("radeon")
def test_a_cpu_node_between_two_pieces_does_not_crash(driver):
    driver.late_streams = 1
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"]),
        helper.make_node("SequenceConstruct", ["a"], ["sequence"]),
        helper.make_node("ConcatFromSequence", ["sequence"], ["b"], axis=0),
        helper.make_node("MatMul", ["b", "w"], ["y"]),
    ]
    session = ortrocm.InferenceSession(model(nodes, ["n", 8], [models.shift_matrix("w", 1, 8)]))
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, rows())[0], np.roll(rows()["x"], 2, 1))
        session.unload()
    assert driver.gpu.gemms == 4
    whole = ortrocm.InferenceSession(chain())
    assert "cpu_control_flow" not in whole.get_provider_options()[MIGRAPHX]
