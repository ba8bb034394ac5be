import dataclasses
import os
import pickle
import sys
from pathlib import Path

import pytest

import ortrocm
from ortrocm.hardware import libraries, topology
from ortrocm.hardware.discovery import survey
from tests.simulator import clients
from tests.simulator.hosts import HOSTS
from tests.support import card_file, gpus, host, on


def buses():
    return [device.pci_address[5:7] for device in ortrocm.devices()]


# test_apus.py has the hosts that differ only in their memory.
LISTED = [name for name in HOSTS if name != "wsl2" and not name.startswith("apu_with")]


@pytest.mark.parametrize("name", [on(name, name) for name in LISTED])
def test_lists_what_hip_lists_without_starting_it(name, driver):
    usable = [gpu for gpu in gpus() if gpu.in_container]
    predicted = ortrocm.devices()
    assert [(d.index, d.pci_address, d.name, d.arch, d.integrated) for d in predicted] == [
        (index, gpu.hip_address, gpu.name, gpu.arch, gpu.integrated)
        for index, gpu in enumerate(usable)
    ]
    assert not libraries.loaded(libraries.HIP)
    clients.current_device()
    assert driver.starts == 1
    assert ortrocm.devices() == predicted


@host("radeon")
def test_a_device_is_an_immutable_record():
    (device,) = ortrocm.devices()
    assert device.uuid == "GPU-0cc350277756f7a7"
    assert pickle.loads(pickle.dumps(device)) == device
    with pytest.raises(dataclasses.FrozenInstanceError):
        device.index = 1


@host("radeon")
def test_a_card_without_a_product_name_is_looked_up(monkeypatch, tmp_path):
    card_file("product_name").unlink()
    (tmp_path / "ids").write_text("1.0.0\n73BF,\tC0,\tOther\n73BF,\tC1,\tListed name\n")
    monkeypatch.setattr(topology, "_NAME_TABLES", [str(tmp_path / "ids")])
    assert ortrocm.devices()[0].name == "Listed name"


@host("four_shuffled")
def test_masks_apply_until_hip_starts_and_not_after(driver):
    os.environ.update(ROCR_VISIBLE_DEVICES="3,1,0", HIP_VISIBLE_DEVICES="2,0")
    assert buses() == ["c3", "43"]
    clients.hip()  # loaded, as by `import torch`, but not started
    os.environ["HIP_VISIBLE_DEVICES"] = "1"
    assert ortrocm.memory_info(source="sysfs").total == gpus()[1].vram
    assert driver.starts == 0
    clients.current_device()
    os.environ["HIP_VISIBLE_DEVICES"] = "0"
    assert buses() == ["03"]
    assert ortrocm.memory_info(source="sysfs").total == gpus()[1].vram


@host("four_shuffled")
def test_hips_list_replaces_a_wrong_prediction(driver):
    driver.gpus[0].rejected = 1
    third = ortrocm.devices()[2]
    assert ortrocm.memory_info(third).total == gpus()[2].vram
    assert buses() == ["03", "83", "43"]
    assert ortrocm.memory_info(0, source="sysfs").total == gpus()[1].vram
    assert "HIP, which has started, does not list it" in survey().describe()


@host("partitioned_mi300_one_address")
def test_refuses_to_guess_which_partition_hip_means(driver):
    driver.gpus[0].rejected = 1
    assert ortrocm.memory_info(0).source == "hip"
    driver.mem_info_error = 1
    with pytest.raises(ortrocm.ProbeError, match="no single GPU with this PCI address"):
        ortrocm.memory_info(0)


@host("wsl2")
def test_wsl2_asks_hip():
    name, uuid = "AMD Radeon RX 6800 XT", "GPU-0cc350277756f7a7"
    assert ortrocm.devices() == [ortrocm.Device(0, "0000:03:00.0", uuid, name, "gfx1030", False)]
    assert ortrocm.memory_info().source == "hip"


@host("four_shuffled")
def test_a_denied_node_is_skipped_but_a_wrong_group_stops_everything():
    Path(topology.KFD, "topology/nodes/1/properties").chmod(0)
    assert buses() == ["03", "83", "43"]
    assert "1 more denied" in survey().describe()
    Path(f"/dev/dri/renderD{gpus()[3].render_minor}").chmod(0o400)
    assert buses() == []
    assert "Permission denied, which stops ROCm" in survey().describe()


@host("radeon")
def test_no_dev_kfd_means_no_device():
    Path("/dev/kfd").unlink()
    assert ortrocm.devices() == []
    with pytest.raises(ortrocm.NoDeviceError, match="cannot open /dev/kfd"):
        ortrocm.memory_info()


@host("four_shuffled", hip=False, env={"HIP_VISIBLE_DEVICES": "GPU-7e57"})
@pytest.mark.parametrize(("release", "visible"), [("6.1.40091", []), ("6.2.41133", ["43"])])
def test_hip_reads_uuids_from_6_2(release, visible, tmp_path):
    (tmp_path / f"libamdhip64.so.{release}").touch()
    (tmp_path / "libamdhip64.so").symlink_to(f"libamdhip64.so.{release}")
    os.environ["LD_LIBRARY_PATH"] = str(tmp_path)
    assert buses() == visible


class TorchDevice:
    type, index = "cuda", 2

    def __str__(self):
        return "cuda:2"


@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "2,0"})
def test_listing_opens_no_node_twice_and_no_hidden_one():
    opened = []
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    for _ in range(3):
        assert buses() == ["83", "c3"]
    nodes = [f"/dev/dri/renderD{gpus()[node].render_minor}" for node in (2, 0)]
    assert [path for path in opened if path.startswith("/dev/")] == ["/dev/kfd", *nodes]


@host("four_shuffled")
def test_ways_to_name_a_device():
    third = ortrocm.devices()[2]
    renumbered = dataclasses.replace(third, index=0)
    for name in (2, "2", "0000:83:00.0", "83:00.0", "gpu-0CC350277756F7A7", third, renumbered):
        assert ortrocm.memory_info(name, source="sysfs").total == gpus()[2].vram
    for name in ("cuda:2", "GPU 2", " 'hip:2' ", "rocm:2", TorchDevice(), "\ufeff2\r\n"):
        assert survey().find(name).device == third
    assert survey().find("cuda").device.index == 0
    for name, cause in (("cpu", "does not name a GPU"), ("0,1", "SessionPool")):
        with pytest.raises(ValueError, match=cause):
            survey().find(name)
    for missing in ("cuda:4", 4, -1, "0000:84:00.0", "GPU-0000000000000001"):
        with pytest.raises(ortrocm.NoDeviceError, match=r"(?s)GPU 0 .*GPU 3 .*0000:43:00.0"):
            ortrocm.memory_info(missing)
    with pytest.raises(ValueError, match="PCI address"):
        ortrocm.memory_info("radeon")
    with pytest.raises(TypeError):
        ortrocm.memory_info(True)


@host("partitioned_mi300")
def test_a_uuid_that_partitions_share_is_ambiguous():
    with pytest.raises(ortrocm.NoDeviceError, match="matches 8 GPUs"):
        ortrocm.memory_info(ortrocm.devices()[3].uuid)
