"""Which provider and GPU a session gets, and that it is never silently on the CPU."""

import os
import warnings

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import ortrocm
from ortrocm.hardware import libraries
from ortrocm.sizes import GIB
from tests import models
from tests.models import chain, rows
from tests.simulator.build import stand_ins
from tests.support import (
    AMD,
    CPU,
    CUDA,
    IDLE_HIP,
    MIGRAPHX,
    ROCM,
    amd_builds,
    builds,
    gpus,
    host,
    in_threads,
    on,
)


def on_the_cpu(cause, **arguments):
    """Checks the one warning, and the error that require_gpu gives instead."""
    with pytest.warns(ortrocm.CpuFallbackWarning, match=cause) as caught:
        session = ortrocm.InferenceSession(chain(), **arguments)
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_providers() == [session.plan.provider] == [CPU]
    np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
    with pytest.raises(ortrocm.OrtRocmError, match=cause) as refused:
        ortrocm.InferenceSession(chain(), require_gpu=True, **arguments)
    return refused.type


@builds("cpu")
@host("radeon")
@pytest.mark.parametrize("providers", [None, [CUDA], [ROCM, CPU]])
def test_a_build_without_an_amd_provider(providers, driver):
    assert on_the_cpu("onnxruntime-migraphx", providers=providers) is ortrocm.ProviderError
    assert driver.starts == 0


@amd_builds
@host("no_gpu")
def test_a_host_without_a_gpu():
    providers = [(CUDA, {"device_id": 0})]
    assert on_the_cpu("load the amdgpu driver", providers=providers) is ortrocm.NoDeviceError
    with pytest.raises(ortrocm.NoDeviceError):
        ortrocm.InferenceSession(chain(), device=1)


@amd_builds
@host("radeon", env={"HIP_VISIBLE_DEVICES": "1"})
def test_a_hidden_gpu():
    assert on_the_cpu("hidden by HIP_VISIBLE_DEVICES='1'") is ortrocm.NoDeviceError


@amd_builds
@host("radeon", hip=False)
def test_a_missing_rocm_library(capfd):
    assert on_the_cpu(r"cannot be loaded: lib\w+\.so\.\d: cannot open") is ortrocm.ProviderError
    assert capfd.readouterr().out == ""


@amd_builds
@host("radeon")
def test_a_gpu_that_hip_rejects(driver):
    driver.gpu.rejected = 1
    assert on_the_cpu("HIP does not start.*gfx1030") is ortrocm.ProviderError


@amd_builds
@host("no_gpu", env={"ORTROCM_REQUIRE_GPU": "true"})
def test_require_gpu_from_the_environment_spares_cpu_requests():
    with pytest.raises(ortrocm.NoDeviceError):
        ortrocm.InferenceSession(chain())
    assert ortrocm.InferenceSession(chain(), providers=[CPU]).plan.provider == CPU
    with pytest.raises(ortrocm.ProviderError, match="contradicts"):
        ortrocm.InferenceSession(chain(), providers=[CPU], require_gpu=True)


@amd_builds
@host("radeon")
def test_a_cpu_request_never_touches_the_gpu():
    session = ortrocm.InferenceSession(chain(), providers=[CPU], memory_limit="1GiB")
    session.run(None, rows())
    session.trim()
    assert session.plan == ortrocm.Plan(CPU, None, None, None, False)
    assert session.memory_usage() == ortrocm.MemoryUsage(0, 0)
    assert not libraries.loaded(libraries.HIP)


@builds("migraphx")
@host("radeon")
def test_providers_attached_to_the_options_pass_through():
    options = onnxruntime.SessionOptions()
    options.add_provider(MIGRAPHX, {"migraphx_fp16_enable": "1"})
    with pytest.warns(RuntimeWarning, match="memory_limit cannot be applied"):
        session = ortrocm.InferenceSession(chain(), options, memory_limit="1GiB")
    assert session.get_provider_options()[MIGRAPHX]["migraphx_fp16_enable"] == "1"
    assert session.plan == ortrocm.Plan(MIGRAPHX, None, None, None, False)


@amd_builds
@host("two_radeons")
@pytest.mark.parametrize("asked", [CUDA, ROCM, MIGRAPHX])
def test_any_gpu_request_becomes_the_amd_provider(asked, driver, caplog):
    options = {"device_id": 1, "gpu_mem_limit": "2GB", "cudnn_conv_algo_search": "DEFAULT"}
    options["cudnn_conv_use_max_workspace"] = 0
    session = ortrocm.InferenceSession(chain(), None, [asked, CPU], [options, {}])
    session.run(None, rows())
    assert (session.plan.provider, session.plan.limit) == (AMD, 2 * 10**9)
    assert [held > 0 for held in driver.allocated] == [False, True]
    assert sum(message.startswith("For this build") for message in caplog.messages) == 1
    assert "cudnn_conv_algo_search is dropped" in caplog.text
    if AMD == ROCM:
        assert session.get_provider_options()[ROCM]["miopen_conv_use_max_workspace"] == "0"


@amd_builds
@host("radeon")
def test_bad_options_raise(driver):
    switch = "tunable_op_enable" if AMD == ROCM else "migraphx_fp16_enable"
    for options, message in (
        ({"gpu_mem_limt": 1}, f"Did you mean 'gpu_mem_limit'.*{switch}"),
        ({switch: "maybe"}, f"{switch}='maybe'"),
        ({"gpu_mem_limit": "80"}, "gpu_mem_limit='80'"),
        ({"device_id": "first"}, "device_id='first'"),
    ):
        with pytest.raises(ValueError, match=message):
            ortrocm.InferenceSession(chain(), providers=[(AMD, options)])
    assert driver.gpu.allocated == 0


@amd_builds
@pytest.mark.parametrize(
    "node", [on("igpu_and_radeon", 1), on("apu", 0), on("pod", 5), on("wsl2", 0)]
)
def test_the_default_is_the_first_discrete_gpu(node, driver):
    session = ortrocm.InferenceSession(chain())
    session.run(None, rows())
    assert [index for index, held in enumerate(driver.allocated) if held] == [node]
    assert session.plan.memory.total == gpus()[node].size


@amd_builds
@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "3,2,0"})
def test_the_chosen_gpu_gives_the_limit_and_holds_the_memory(driver):
    driver.mem_info_error = 1
    driver.occupy(2, compute=6 * GIB - IDLE_HIP)
    second = ortrocm.devices()[1]
    os.environ["ORTROCM_DEVICE"] = second.uuid
    for device in (1, "0000:83:00.0", second.uuid, second, None):
        with ortrocm.InferenceSession(chain(), device=device) as session:
            in_threads(lambda thread: session.run(None, rows(100_000 * (thread + 1))), 2)
            assert session.plan.limit == 10 * GIB
            assert [held > 0 for held in driver.allocated] == [False, False, True, False]
    with pytest.raises(ortrocm.NoDeviceError, match=r"(?s)device=3 .*GPU 2 .*hidden by HIP_V"):
        ortrocm.InferenceSession(chain(), device=3)


@amd_builds
@host("two_radeons")
def test_set_providers_applies_it_all_again(driver):
    session = ortrocm.InferenceSession(chain(), memory_limit="25%")
    session.run(None, rows())
    session.set_providers([CUDA], [{"device_id": 1}])
    session.run(None, rows())
    assert (session.plan.device.index, session.plan.limit) == (1, 4 * GIB)
    with pytest.raises(ortrocm.NoDeviceError):
        session.set_providers([CUDA], [{"device_id": 2}])
    session.run(None, rows())
    assert [held > 0 for held in driver.allocated] == [False, True]
    session.set_providers([CPU])
    assert (session.plan.provider, driver.allocated) == (CPU, [0, 0])


def session_that_fails_once(**arguments):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(stand_ins() / "libep_fail.so"))
    nodes = [
        helper.make_node("FailOnce", ["x"], ["unused"], domain="test"),
        helper.make_node("Relu", ["x"], ["y"]),
    ]
    return ortrocm.InferenceSession(models.model(nodes, ["batch", 8]), options, **arguments)


@builds("rocm")
@host("radeon")
def test_a_provider_that_fails_later_warns_once(driver, capfd):
    session = session_that_fails_once()
    with pytest.warns(ortrocm.CpuFallbackWarning, match="the device was lost") as caught:
        np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
    assert len(caught) == 1
    assert (session.plan.provider, session.get_providers(), driver.allocated) == (CPU, [CPU], [0])
    assert capfd.readouterr().out == ""


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("how", ["require_gpu", "disable_fallback", "warnings as errors"])
def test_a_provider_that_fails_later_can_be_an_error(how):
    session = session_that_fails_once(require_gpu=how == "require_gpu")
    expected = ortrocm.ProviderError if how == "require_gpu" else ortrocm.CpuFallbackWarning
    if how == "disable_fallback":
        session.disable_fallback()
        expected = onnxruntime.capi.onnxruntime_pybind11_state.EPFail
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(expected, match="the device was lost"):
            session.run(None, rows())
    session.run(None, rows())
    assert session.get_providers()[0] == ROCM


@amd_builds
@host("radeon")
def test_provider_names_are_understood_as_people_type_them(caplog):
    for name in ("ROCmExecutionProvider", "migraphx", " CudaExecutionProvider\n", '"ROCm EP"'):
        providers = [(name, {"gpu_mem_limit": "1GiB"}), "cpu"]
        session = ortrocm.InferenceSession(chain(), providers=providers)
        assert (session.get_providers(), session.plan.limit) == ([AMD, CPU], GIB)
    session.set_providers(["CpuExecutionProvider"])
    assert session.get_providers() == [CPU]
    on_the_cpu(f"did you mean {ROCM}", providers=["ROCMExectionProvider"])
    assert ortrocm.InferenceSession(chain(), providers=["MIGrapX", AMD]).plan.provider == AMD
    assert f"MIGrapX is dropped (did you mean {MIGRAPHX}?)" in caplog.text
