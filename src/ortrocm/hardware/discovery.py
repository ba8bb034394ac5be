"""Lists the GPUs as HIP would, or as HIP does once it has started."""

import errno
import os
import threading
from dataclasses import dataclass

from ortrocm import _native
from ortrocm.errors import NoDeviceError
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.device import Device, matching, parse_device
from ortrocm.hardware.gauge import gauge_of
from ortrocm.hardware.topology import NO_UUID, Node, read_topology
from ortrocm.hardware.visibility import Masks, apply_masks, hip_variable, mask_for_only
from ortrocm.lazy import cached_property

# ROCm passes over a GPU whose render node is absent or denied, which is how containers get only
# some. Any other error stops it.
PASSED_OVER = (errno.ENOENT, errno.EPERM)
_READ_WRITE = os.R_OK | os.W_OK


@dataclass(frozen=True)
class Gpu:
    device: Device
    node: Node | None  # None if only HIP knows of it

    @cached_property
    def gauge(self) -> _native.Gauge | None:
        return gauge_of(self.node) if self.node else None

    @property
    def key(self) -> str:
        """Names the physical GPU or partition, alike in every process and container."""
        return self.node.key if self.node else self.device.pci_address


@dataclass(frozen=True)
class Survey:
    gpus: tuple[Gpu, ...]
    hidden: tuple[tuple[Node, str], ...]  # each with the reason
    remarks: tuple[str, ...]

    @property
    def devices(self) -> list[Device]:
        return [gpu.device for gpu in self.gpus]

    def find(self, wanted: object, setting: str = "device") -> Gpu:
        if type(wanted) is int and 0 <= wanted < len(self.gpus):
            return self.gpus[wanted]
        found = matching(parse_device(wanted, setting), self.devices)
        if len(found) == 1:
            return self.gpus[found[0].index]
        problem = f"matches {len(found)} GPUs; give an index" if found else "matches no GPU"
        raise NoDeviceError(f"{setting}={wanted!r} {problem}. {self.describe()}")

    def describe(self) -> str:
        lines = [f"{gpu.device}, {gpu.device.uuid}" for gpu in self.gpus]
        lines += [f"{node.name} at {node.pci_address}: {reason}" for node, reason in self.hidden]
        head = "This process has:" if self.gpus else "This process has no usable AMD GPU:"
        return "\n  ".join([head, *lines, *self.remarks])


def devices() -> list[Device]:
    """The GPUs that HIP lists, in its order. It does not start HIP, so it is safe before a fork."""
    return survey(refresh=True).devices


def survey(*, refresh: bool = False) -> Survey:
    """The last survey, unless something has happened that could change it."""
    global _latest
    state = (_native.loader_generation(), _native.visibility_masks(), hip.listed())
    last_state, hip_is_dormant, last = _latest
    if last and state == last_state and not hip_is_dormant and not refresh:
        return last
    # While one thread tries /dev/kfd, another would take that for HIP having started.
    with _lock:
        started = hip.started()
        if not last or state != last_state or started or refresh:
            last = _take_survey(Masks(*state[1]), started)
        _latest = state, not started and bool(libraries.loaded(libraries.HIP)), last
    return last


def nodes_under_mask(hip_mask: str) -> list[Node]:
    """What HIP would list if HIP_VISIBLE_DEVICES had this value."""
    return _predict(read_topology().nodes, Masks(_native.visibility_masks()[0], hip_mask))[0]


def variables_for_only(gpu: Gpu) -> dict[str, str]:
    """The variables that leave only this GPU, within the masks that are set."""
    masks = Masks(*_native.visibility_masks())
    # HIP then ignores CUDA's variable, but other programs compare the two.
    names = ["HIP_VISIBLE_DEVICES", *["CUDA_VISIBLE_DEVICES"] * (masks.cuda is not None)]
    return dict.fromkeys(names, mask_for_only(gpu.device.index, masks))


def _take_survey(masks: Masks, started: bool) -> Survey:
    topology = read_topology()
    wsl = not topology.nodes and os.path.exists(hip.DXG)
    visible, hidden = _predict(topology.nodes, masks)
    remarks = []
    if topology.denied:
        remarks.append(
            f"{topology.denied} more denied by the device cgroup; "
            "give the container --device /dev/kfd --device /dev/dri to use them"
        )
    elif not topology.nodes and not wsl:
        remarks.append("the kernel lists none; if there is one, load the amdgpu driver")

    gpus = [Gpu(_device(index, node), node) for index, node in enumerate(visible)]
    if started or wsl:
        try:
            gpus = _join(hip.start(), gpus, topology.nodes)
        except _native.Failure as failure:
            remarks.append(f"HIP lists none: {failure}")
            if wsl and os.environ.get(hip.DXG_DETECTION) != "1":
                remarks.append(f"on WSL 2, ROCm before 7.13 needs {hip.DXG_DETECTION}=1")
        taken = [gpu.node for gpu in gpus]
        unlisted = "HIP, which has started, does not list it"
        hidden = {n: hidden.get(n, unlisted) for n in topology.nodes if n not in taken}
    return Survey(tuple(gpus), tuple(hidden.items()), tuple(remarks))


def _predict(nodes: tuple[Node, ...], masks: Masks) -> tuple[list[Node], dict[Node, str]]:
    """Opening a render node wakes a sleeping GPU, so hidden ones are judged by their mode alone."""
    if nodes and (error := _open_once("/dev/kfd")):
        return [], dict.fromkeys(nodes, f"cannot open /dev/kfd: {error.strerror}")
    hidden: dict[Node, str] = {}
    while True:
        usable = [node for node in nodes if node not in hidden]
        visible, masked = under_masks(usable, masks)
        suspects = [node for node in usable if not os.access(node.render_node, _READ_WRITE)]
        for node in (*suspects, *visible):
            if error := _open_once(node.render_node):
                break
        else:
            return visible, {**hidden, **masked}
        hidden[node] = f"cannot open {node.render_node}: {error.strerror}"
        if error.errno not in PASSED_OVER:
            return [], dict.fromkeys(nodes, f"{hidden[node]}, which stops ROCm from starting")


def _open_once(path: str) -> OSError | None:
    if path in _opened and os.access(path, _READ_WRITE):
        return None
    if not (error := open_error(path)):
        _opened.add(path)
    return error


def under_masks(usable: list[Node], masks: Masks) -> tuple[list[Node], dict[Node, str]]:
    """The nodes that the variables leave, in HIP's order, and why the others are hidden."""
    _, hip_mask = hip_variable(masks) or ("", "")
    too_old_for_uuids = "GPU-" in hip_mask and (hip.version() or (6, 2)) < (6, 2)
    seen = apply_masks([n.uuid for n in usable], masks, hip_reads_uuids=not too_old_for_uuids)
    hidden = {usable[position]: reason for position, reason in seen.hidden.items()}
    return [usable[position] for position in seen.visible], hidden


def open_error(path: str) -> OSError | None:
    """access() does not see a device cgroup; only opening the file does."""
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return error
    return None


def _join(
    listed: list[_native.HipDevice], predicted: list[Gpu], nodes: tuple[Node, ...]
) -> list[Gpu]:
    # Some drivers give all partitions one address. Only a prediction that HIP confirms in full
    # can tell those apart.
    if [entry.pci_address for entry in listed] == [gpu.device.pci_address for gpu in predicted]:
        return predicted
    gpus = []
    for index, entry in enumerate(listed):
        matches = [node for node in nodes if node.pci_address == entry.pci_address]
        if len(matches) == 1:
            gpus.append(Gpu(_device(index, matches[0]), matches[0]))
        else:
            uuid = f"GPU-{entry.uuid}" if entry.uuid else NO_UUID
            name, arch = entry.name or "AMD GPU", entry.arch.partition(":")[0] or "unknown"
            device = Device(index, entry.pci_address, uuid, name, arch, entry.integrated)
            gpus.append(Gpu(device, None))
    return gpus


def _device(index: int, node: Node) -> Device:
    return Device(index, node.pci_address, node.uuid, node.name, node.arch, node.integrated)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
_opened: set[str] = set()
# The process's state, whether HIP was loaded but had not started, and the survey.
_latest: tuple[object, bool, Survey | None] = (None, False, None)
os.register_at_fork(after_in_child=_after_fork)
