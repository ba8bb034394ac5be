"""What only the MIGraphX provider needs."""

import onnxruntime
import pytest

import ortrocm
from ortrocm.sizes import MIB
from tests.models import chain, mebibytes
from tests.support import builds, host

pytestmark = builds("migraphx")


@pytest.fixture(autouse=True)
def tensors_alone(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0


@host("two_radeons")
def test_a_bind_allocates_on_the_sessions_gpu(driver):
    second, _first = (ortrocm.InferenceSession(chain(256), device=n) for n in (1, 0))
    second.io_binding().bind_cpu_input("x", mebibytes(50)["x"])
    assert driver.allocated[0] < 50 * MIB <= driver.allocated[1]


@host("radeon")
def test_a_shortage_never_swaps_the_model(tmp_path):
    path, other = tmp_path / "model.onnx", tmp_path / "other.onnx"
    other.write_bytes(chain(8))

    def short_after(change):
        path.write_bytes(chain(256, 3))
        session = ortrocm.InferenceSession(path, memory_limit="100MiB")
        change()
        with pytest.raises(ortrocm.OutOfMemoryError):
            session.run(None, mebibytes(30))
        return session

    for change in (lambda: other.replace(path), path.unlink):
        assert short_after(change).run(None, mebibytes(1))[0].shape == (1024, 256)
    overwritten = short_after(lambda: path.write_bytes(chain(8)))
    with pytest.raises(ortrocm.OrtRocmError, match=r"model\.onnx has changed"):
        overwritten.run(None, mebibytes(1))


@host("radeon")
def test_what_fitted_still_fits_after_a_shortage_with_a_binding():
    session = ortrocm.InferenceSession(chain(256, 3), memory_limit="100MiB")
    binding = session.io_binding()

    def run(size):
        binding.bind_cpu_input("x", mebibytes(size)["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)

    for _ in range(3):
        run(14)
        with pytest.raises(ortrocm.OutOfMemoryError):
            run(30)


@host("two_radeons")
def test_parallel_mode_on_another_gpu_warns():
    options = onnxruntime.SessionOptions()
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    with pytest.warns(RuntimeWarning, match="runs on GPU 0 and not on GPU 1"):
        ortrocm.InferenceSession(chain(), options, device=1)
