"""The marker and the fixtures, in users' suites of their own."""

import json
import textwrap

from ortrocm.sizes import GIB
from tests.pytest_plugin.conftest import MODELS
from tests.sharing.workers import claim_files
from tests.support import NO_GUARD, amd_builds, builds, host

MARKED = """
    @pytest.mark.rocm
    def test_marked(): pass
    def test_fixture(rocm_gpu): pass
    def test_plain(): pass
"""


@host("no_gpu")
def test_without_a_gpu_tests_skip_or_fail(suite):
    found, output = suite(MARKED)
    assert found == {"marked": "SKIPPED", "fixture": "SKIPPED", "plain": "PASSED"}
    assert "no usable AMD GPU" in output
    found, _ = suite(MARKED, "--rocm-required")
    assert found == {"marked": "ERROR", "fixture": "ERROR", "plain": "PASSED"}


@host("radeon")
def test_a_device_of_cpu_counts_as_no_gpu(suite):
    found, output = suite(MARKED, ORTROCM_DEVICE="cpu")
    assert found == {"marked": "SKIPPED", "fixture": "SKIPPED", "plain": "PASSED"}
    assert "ORTROCM_DEVICE=cpu keeps sessions off the GPU" in output


@host("radeon")
def test_it_is_inert_until_used(suite, driver):
    code = """
        def test_inert(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("ortrocm")
            assert not {"onnxruntime", "numpy", "ortrocm._guard"} & set(sys.modules)
            assert not os.listdir("/dev/shm")
    """
    found, _ = suite(code + textwrap.indent(MARKED, "    "), "--rocm-required")
    assert found == dict.fromkeys(["inert", "marked", "fixture", "plain"], "PASSED")
    assert driver.starts == 0


@builds("cpu")
@host("radeon")
def test_a_gpu_that_the_build_cannot_use_fails_when_it_is_required(suite):
    code = "@pytest.mark.rocm\ndef test_session(): ortrocm.InferenceSession(chain())"
    assert suite(code, "--rocm-required", imports=MODELS)[0] == {"session": "FAILED"}


@builds("rocm")
@host("two_radeons")
def test_each_xdist_worker_gets_a_gpu_and_a_share(suite, driver, tmp_path):
    driver.skip_arithmetic = 1
    code = """
        def wait_for(count):
            while len(list(pathlib.Path().glob("gw*"))) < count:
                time.sleep(0.05)

        def test_share(request, worker_id):
            wait_for(int(worker_id[2:]))  # each books after the one before has filled its share
            share = request.getfixturevalue("rocm_gpu")
            first = ortrocm.InferenceSession(chain(256))
            hard_coded = [("CUDAExecutionProvider", {"device_id": 0})]
            second = ortrocm.InferenceSession(chain(256), providers=hard_coded)
            first.run(None, mebibytes(2800))
            with pytest.raises(ortrocm.OutOfMemoryError):
                second.run(None, mebibytes(share.memory_limit // 2**21 + 1))
            second.run(None, mebibytes(2800))
            assert first.plan.device == second.plan.device == share.device
            bus = share.device.pci_address[5:7]
            pathlib.Path(worker_id).write_text(json.dumps([bus, share.memory_limit]))
            wait_for(3)
    """
    _, output = suite(code, "-n3", "--dist=each", imports=MODELS)
    assert "3 passed" in output
    shares = [json.loads((tmp_path / f"gw{worker}").read_text()) for worker in range(3)]
    assert shares == [["03", int(6.4 * GIB)], ["07", int(12.8 * GIB)], ["03", int(6.4 * GIB)]]
    assert claim_files() == []


STRICT = """
    pytestmark = pytest.mark.usefixtures("rocm_strict")
    kept = []

    @pytest.fixture(scope="module")
    def shared():
        return ortrocm.InferenceSession(chain(256))

    @pytest.fixture
    def make():
        made = []
        return lambda: made.append(ortrocm.InferenceSession(chain(256))) or made[-1]

    def test_local():
        session = ortrocm.InferenceSession(chain(256))
        session.run(None, mebibytes(1))

    def test_fixtures(shared, make):
        for session in (shared, make()):
            session.run(None, mebibytes(8))

    def test_open():
        kept.append(ortrocm.InferenceSession(chain(256)))

    @pytest.fixture(autouse=True)
    def leaky(request):
        if "leaky" in request.node.name:
            kept.append(ortrocm.InferenceSession(chain(256)))

    def test_leaky_fixture(): pass

    def test_tensor():
        with ortrocm.InferenceSession(chain(256)) as session:
            binding = session.io_binding()
            binding.bind_cpu_input("x", mebibytes(1)["x"])
            binding.bind_output("y", "cuda", 0)
            session.run_with_iobinding(binding)
            kept.append(binding.get_outputs())

    def test_cpu_on_purpose():
        ortrocm.InferenceSession(chain(), providers=["CPUExecutionProvider"])

    @pytest.mark.filterwarnings("ignore")
    def test_fallback():
        ortrocm.InferenceSession(chain(), providers=["OpenVINOExecutionProvider"])
"""


@amd_builds
@host("radeon")
def test_leaks_and_fallbacks_fail(suite):
    found, output = suite(STRICT, imports=MODELS)
    passed = dict.fromkeys(["local", "fixtures", "cpu_on_purpose"], "PASSED")
    leaked = dict.fromkeys(["open", "leaky_fixture", "tensor"], "ERROR")
    assert found == {**passed, **leaked, "fallback": "FAILED"}, output
    assert "MiB of GPU memory, and leaves 0 session(s) open" in output
    assert "fell back on the CPU: this ONNX Runtime has no OpenVINO" in output
    found, _ = suite(STRICT, "-k", "open or local", imports=MODELS, **NO_GUARD)
    assert found == {"local": "PASSED", "open": "ERROR"}
