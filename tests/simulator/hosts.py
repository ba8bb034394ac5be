"""The simulated machines, as data."""

from dataclasses import dataclass, replace

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """One KFD node. A host lists them in KFD order."""

    bus: int
    card: int
    unique_id: int
    name: str = "AMD Radeon RX 6800 XT"
    gfx: int = 100300
    pci_id: int = 0x73BF  # ROCr takes the architecture from this, where it knows the id
    vram: int = 16 * GIB
    shared_pool: int = 0  # an APU's GTT pool, when the kernel allocates from it
    integrated: bool = False
    partition: int = 0
    partitions: int = 1
    partition_shift: int = 0  # where the driver puts the partition in location_id: bit 0 or 28
    in_container: bool = True  # False: in sysfs, but with no render node

    @property
    def size(self):
        return (self.shared_pool or self.vram) // self.partitions

    @property
    def card_address(self):
        return f"0000:{self.bus:02x}:00.0"

    @property
    def location_id(self):
        return self.bus << 8 | self.partition << self.partition_shift

    @property
    def hip_address(self):
        return f"0000:{self.bus:02x}:00.{self.location_id & 7}"

    @property
    def render_minor(self):
        return 128 + self.card

    @property
    def gpu_id(self):
        return 1000 + self.card

    @property
    def arch(self):
        return f"gfx{self.gfx // 10000}{self.gfx // 100 % 100:x}{self.gfx % 100:x}"


@dataclass(frozen=True)
class Host:
    gpus: tuple[Gpu, ...]
    wsl: bool = False  # /dev/dxg, and no amdgpu driver
    ram: int = 0  # for a /proc/meminfo of its own


def instinct(card, **fields):
    fields = {"bus": 0x11 + 0x10 * card, "unique_id": 0x3000_0000_0000_0000 + card, **fields}
    model = {"name": "AMD Instinct MI300X", "gfx": 90402, "pci_id": 0x74A1, "vram": 192 * GIB}
    return Gpu(card=card, **model, **fields)


def partitioned_mi300(shift):
    shared = {"bus": 0x1B, "unique_id": 0x300C, "partitions": 8, "partition_shift": shift}
    return Host(tuple(instinct(n, partition=n, **shared) for n in range(8)))


RADEON = Gpu(bus=0x03, card=0, unique_id=0x0CC350277756F7A7)
APU = Gpu(
    bus=0xC4,
    card=0,
    unique_id=0,
    name="AMD Radeon 780M",
    gfx=110003,
    pci_id=0x15BF,
    vram=512 * MIB,
    shared_pool=8 * GIB,
    integrated=True,
)
STRIX_HALO = replace(APU, name="AMD Radeon 8060S", gfx=110501, pci_id=0x1586)
MI300A = replace(instinct(0), name="AMD Instinct MI300A", pci_id=0x74A0, vram=0, integrated=True)
INSTINCTS = tuple(instinct(n) for n in range(8))

HOSTS = {
    "no_gpu": Host(()),
    "radeon": Host((RADEON,)),
    "gfx1100": Host((replace(RADEON, name="AMD Radeon RX 7900 GRE", gfx=110000, pci_id=0x744C),)),
    "headless_radeon": Host((replace(RADEON, card=1),)),
    "two_radeons": Host((RADEON, replace(RADEON, bus=0x07, card=1, unique_id=0x77))),
    "old_card_first": Host(
        (
            replace(RADEON, name="AMD Radeon RX 5700 XT", gfx=100100, pci_id=0x731F),
            replace(RADEON, bus=0x07, card=1, unique_id=0x77),
        )
    ),
    "igpu_and_radeon": Host((APU, replace(RADEON, card=1))),
    "apu": Host((APU,)),
    "apu_on_old_kernel": Host((replace(APU, shared_pool=0),)),
    "strix_halo": Host((STRIX_HALO,)),
    "apu_with_a_large_pool": Host((replace(STRIX_HALO, shared_pool=96 * GIB),), ram=124 * GIB),
    "apu_with_a_pool_above_ram": Host((replace(STRIX_HALO, shared_pool=128 * GIB),), ram=124 * GIB),
    "apu_with_a_large_carve_out": Host(
        (replace(STRIX_HALO, vram=96 * GIB, shared_pool=16 * GIB),), ram=32 * GIB
    ),
    "apu_with_equal_halves": Host(
        (replace(STRIX_HALO, vram=32 * GIB, shared_pool=32 * GIB),), ram=64 * GIB
    ),
    "mi300a": Host((replace(MI300A, shared_pool=96 * GIB),), ram=128 * GIB),
    # KFD, card and PCI orders all differ, and each GPU has its own size.
    "four_shuffled": Host(
        (
            Gpu(bus=0xC3, card=2, unique_id=0xA1B2C3D4E5F60718, vram=8 * GIB),
            Gpu(bus=0x03, card=3, unique_id=0xA1B2FFFF00001111, vram=12 * GIB),
            Gpu(bus=0x83, card=1, unique_id=0x0CC350277756F7A7, vram=16 * GIB),
            Gpu(bus=0x43, card=0, unique_id=0x7E57000012345678, vram=24 * GIB),
        )
    ),
    # One GPU has no unique id, and two share one.
    "four_with_odd_ids": Host(
        tuple(
            Gpu(bus=0x10 + card, card=card, unique_id=unique_id)
            for card, unique_id in enumerate((0, *[0xA1B2C3D4E5F60718] * 2, 0x7E57000012345678))
        )
    ),
    "four_instincts": Host(INSTINCTS[:4]),
    "eight_instincts": Host(INSTINCTS),
    "partitioned_mi300": partitioned_mi300(shift=0),
    "partitioned_mi300_one_address": partitioned_mi300(shift=28),
    "pod": Host(tuple(replace(gpu, in_container=gpu.card == 5) for gpu in INSTINCTS)),
    "wsl2": Host((RADEON,), wsl=True),
}
