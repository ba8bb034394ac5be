"""A real local Ray cluster, on loopback."""

import contextlib
import os
import runpy
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

import ortrocm
from ortrocm.sharing.admission import candidates
from ortrocm.sizes import GIB
from tests.hardware.sources import smi_libraries
from tests.models import chain, mebibytes, rows
from tests.support import IDLE_HIP, builds, host

LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
}
UNMASKED = {"RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1"}
# Ray recognises AMD GPUs through amdsmi.
FOUND_BY_RAY = {"prepare": smi_libraries(rocm_smi=True, amdsmi=True), "offline": True}


@contextlib.contextmanager
def cluster(gpus):
    ray = pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=80 * 2**20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


class Model:
    def __init__(self):
        self.sessions = [ortrocm.InferenceSession(chain(256)) for _ in range(2)]

    def plan(self):
        return self.sessions[0].plan

    def run(self, size):
        self.sessions[0].run(None, mebibytes(size))

    def hold_in_each(self, size):
        bindings = [session.io_binding() for session in self.sessions]
        for binding in bindings:
            binding.bind_cpu_input("x", mebibytes(size)["x"])
        return [session.loaded for session in self.sessions]


@builds("rocm")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "_",
    [
        pytest.param(0, id=name, marks=host("four_shuffled", env={**LOCAL, **env}, **FOUND_BY_RAY))
        for name, env in (
            ("masked", {"HIP_VISIBLE_DEVICES": "2,1"}),
            ("unmasked", {"HIP_VISIBLE_DEVICES": "2,1", **UNMASKED}),
        )
    ],
)
def test_an_actor_gets_rays_gpu_and_its_share_as_a_limit(_, driver):
    driver.skip_arithmetic = 1
    with cluster(gpus=2) as ray:
        whole = ray.remote(num_cpus=0, num_gpus=1)(Model).remote()
        assert ray.get(whole.plan.remote()).limit == pytest.approx(16 * GIB, abs=IDLE_HIP)
        quarter = ray.remote(num_cpus=0, num_gpus=0.25, max_concurrency=2)(Model).remote()
        assert ray.get(quarter.plan.remote()).limit == 3 * GIB

        ray.get(quarter.run.remote(1000))
        assert [gpu.gemms for gpu in driver.gpus[:4]] == [0, 1, 0, 0]
        with pytest.raises(ortrocm.OutOfMemoryError, match="process limit: 3 GiB"):
            ray.get(quarter.run.remote(2000))
        assert ray.get(quarter.hold_in_each.remote(2000)) == [False, True]  # they share the limit
        assert driver.gpus[1].allocated_peak <= 3 * GIB

        task = ray.remote(num_cpus=0, num_gpus=0.5)(
            lambda **how: ortrocm.InferenceSession(chain(), **how).plan
        )
        plan = ray.get(task.remote(device="auto"))
        assert (plan.device.pci_address, plan.limit) == ("0000:03:00.0", 6 * GIB)
        with pytest.raises(ortrocm.NoDeviceError, match="matches no GPU"):
            ray.get(task.remote(device=7))


@builds("rocm")
@pytest.mark.filterwarnings("ignore")
@host("two_radeons", env=LOCAL, **FOUND_BY_RAY)
def test_the_example(driver, tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("model.onnx", "in.npy", "out.npy")]
    paths[0].write_bytes(chain())
    np.save(paths[1], rows(150)["x"])
    monkeypatch.setattr(sys, "argv", ["example", *map(os.fspath, paths)])
    with cluster(gpus=2):
        runpy.run_path("examples/ray_batch_inference.py", run_name="__main__")
    np.testing.assert_array_equal(np.load(paths[2]), np.load(paths[1]))
    assert sum(gpu.gemms for gpu in driver.gpus) == 3


@host("four_shuffled", env={"ROCR_VISIBLE_DEVICES": "1,0"})
def test_ray_before_2_45_assigns_by_rocrs_variable(monkeypatch):
    context = SimpleNamespace(
        worker=SimpleNamespace(mode=1),
        get_accelerator_ids=lambda: {"GPU": os.environ["ROCR_VISIBLE_DEVICES"].split(",")},
        get_assigned_resources=lambda: {"GPU": 1},
    )
    ray = SimpleNamespace(
        WORKER_MODE=1, is_initialized=lambda: True, get_runtime_context=lambda: context
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    for mask, buses in (("1,0", ["03", "c3"]), ("2", ["83"])):
        monkeypatch.setenv("ROCR_VISIBLE_DEVICES", mask)
        assert [gpu.device.pci_address[5:7] for gpu in candidates()] == buses
