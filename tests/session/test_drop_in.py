"""The session does all that ONNX Runtime's does."""

import copy
import inspect
import pickle
import queue

import numpy as np
import onnxruntime
import pytest

import ortrocm
from ortrocm.sizes import GIB
from tests.models import chain, minilm, rows, tokens
from tests.support import AMD, CPU, CUDA, IDLE_HIP, amd_builds, builds, host, in_threads

pytestmark = host("radeon")


class Picklable(ortrocm.InferenceSession):
    """As insightface does it."""

    def __getstate__(self):
        return self._model_bytes, self._providers, self.get_provider_options()

    def __setstate__(self, state):
        model, providers, options = state
        self.__init__(model, None, providers, [options[name] for name in providers])


@amd_builds
def test_one_changed_line_runs_a_model_on_the_gpu(driver, tmp_path):
    (tmp_path / "model.onnx").write_bytes(chain(8, 3))
    for model in (chain(8, 3), tmp_path / "model.onnx", str(tmp_path / "model.onnx")):
        kernels = driver.gpu.gemms
        session = ortrocm.InferenceSession(model)
        np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
        assert session.get_providers() == [AMD, CPU]
        assert driver.gpu.gemms > kernels


@builds("rocm")
def test_minilm_runs_on_the_gpu_when_hip_mem_get_info_fails(driver):
    driver.mem_info_error = driver.skip_arithmetic = 1
    driver.occupy(compute=6 * GIB - IDLE_HIP)
    session = ortrocm.InferenceSession(minilm())
    assert session.run(None, tokens(2, 16))[0].shape == (2, 16, 384)
    assert session.plan.memory.source == "rocm_smi"
    assert session.plan.limit == 10 * GIB
    # That figure is for the moment. Reported as an option, it would come back as a cap for life.
    assert session.get_provider_options()[AMD]["gpu_mem_limit"] == str(2**64 - 1)
    assert driver.gpu.gemms >= 36


@builds("cpu")
def test_minilm_on_the_cpu_gives_stocks_answer():
    stock, ours = (m.InferenceSession(minilm(), providers=[CPU]) for m in (onnxruntime, ortrocm))
    np.testing.assert_array_equal(ours.run(None, tokens(2, 8)), stock.run(None, tokens(2, 8)))


@builds("rocm", "migraphx", "cpu")
def test_keeps_every_argument_method_and_attribute():
    providers = onnxruntime.get_available_providers()
    stock, ours = (m.InferenceSession(chain(), providers=providers) for m in (onnxruntime, ortrocm))
    assert isinstance(ours, onnxruntime.InferenceSession)
    assert vars(stock).keys() <= vars(ours).keys()
    for name, method in inspect.getmembers(onnxruntime.InferenceSession, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            theirs = inspect.signature(method).parameters.keys() - {"kwargs"}
            mine = list(inspect.signature(getattr(type(ours), name)).parameters)
            assert set(mine[: len(theirs)]) == theirs, name


@amd_builds
def test_metadata_looks_like_stocks():
    stock, ours = (m.InferenceSession(chain(), providers=[AMD]) for m in (onnxruntime, ortrocm))
    pairs = [(stock.get_inputs()[0], ours.get_inputs()[0])]
    pairs += [(stock.get_modelmeta(), ours.get_modelmeta())]
    for theirs, mine in pairs:
        assert isinstance(mine, type(theirs))
        for name in (name for name in dir(theirs) if not name.startswith("_")):
            assert getattr(mine, name) == getattr(theirs, name)
    assert str(ours.get_outputs()[0]) == str(stock.get_outputs()[0])
    ours.get_inputs()[0].shape[0] = 1
    assert ours.get_inputs()[0].shape == ["batch", 8]


@amd_builds
def test_leaves_the_callers_objects_as_they_were():
    options = onnxruntime.SessionOptions()
    options.logid = "mine"
    providers = [(CUDA, {"gpu_mem_limit": "1GiB", "cudnn_conv_algo_search": "DEFAULT"}), CPU]
    before = copy.deepcopy(providers)
    sessions = in_threads(lambda _: ortrocm.InferenceSession(chain(), options, providers), 8)
    assert options.enable_mem_pattern
    assert providers == before
    assert {session.get_session_options().logid for session in sessions} == {"mine"}
    run_options = onnxruntime.RunOptions()
    sessions[0].run(None, rows(), run_options)
    assert not run_options.terminate


@amd_builds
def test_reported_options_survive_being_passed_back(tmp_path):
    extra = {} if AMD.startswith("ROCM") else {"migraphx_model_cache_dir": str(tmp_path / 'a"b')}
    for limit in ("1GiB", "none"):
        first = Picklable(chain(), providers=[(AMD, extra)], memory_limit=limit)
        second = pickle.loads(pickle.dumps(first))
        assert second.get_provider_options() == first.get_provider_options()
        assert extra.items() <= second.get_provider_options()[AMD].items()
        assert second.plan.limit == first.plan.limit


@amd_builds
def test_every_way_to_run():
    session, feed = ortrocm.InferenceSession(chain()), rows()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(feed["x"])
    answers = [session.run_with_ort_values(None, {"x": value})[0].numpy()]
    answers += session.run(["y"], {"x": value}) + session.run(None, {"x": feed["x"].tolist()})
    for binding in (session.io_binding(), onnxruntime.IOBinding(session)):
        binding.bind_cpu_input("x", feed["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        answers += binding.copy_outputs_to_cpu()
    done = queue.Queue()
    session.run_async(None, feed, lambda *reply: done.put(reply), "mine")
    outputs, user_data, error = done.get(timeout=30)
    assert (user_data, error) == ("mine", "")
    np.testing.assert_array_equal(answers + outputs, [feed["x"]] * 6)


@amd_builds
def test_other_errors_pass_through_unchanged(driver):
    state = onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(state.InvalidProtobuf):
        ortrocm.InferenceSession(b"not a model")
    session = ortrocm.InferenceSession(chain())
    with pytest.raises(state.InvalidArgument):
        session.run(None, rows(width=3))
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})
    if AMD.startswith("ROCM"):
        driver.blas_error = 6
        with pytest.raises(state.Fail, match="ROCBLAS failure 6") as caught:
            session.run(None, rows())
        assert type(caught.value) is state.Fail


@amd_builds
def test_threads_may_share_a_session():
    session = ortrocm.InferenceSession(chain(8, 3))

    def work(thread):
        for step in range(200):
            feed = rows(1 + (thread * 7 + step) % 50)
            np.testing.assert_array_equal(session.run(None, feed)[0], feed["x"])
            if step % 50 == thread:
                session.trim()

    in_threads(work, 8)


@amd_builds
def test_a_misspelt_keyword_is_reported(caplog):
    ortrocm.InferenceSession(chain(), memory_limt="1GiB")
    assert "memory_limt" in caplog.text


def test_a_subclass_may_close_by_dropping_the_native_session():
    class Model(ortrocm.InferenceSession):
        def close(self):
            self._sess = None

    session = Model(chain(), providers=[CPU])
    session.close()
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        session.run(None, rows())


def test_metadata_that_is_not_utf8_fails_only_when_it_is_read():
    session = ortrocm.InferenceSession(chain().replace(b"test", b"t\xe9st"), providers=[CPU])
    assert session.get_modelmeta().producer_name == ""
    with pytest.raises(UnicodeDecodeError):
        _ = session.get_modelmeta().graph_name
