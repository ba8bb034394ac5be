"""An APU is never larger than the machine, and never all free while in use."""

from pathlib import Path

import pytest

import ortrocm
from ortrocm.hardware import gauge
from ortrocm.sizes import GIB
from tests.support import host, on, sanitized


def figures(source):
    info = ortrocm.memory_info(source=source)
    return info.free / GIB, info.total / GIB


@pytest.mark.parametrize(
    "total",
    [
        on("apu_with_a_pool_above_ram", 124),
        on("apu_with_a_large_carve_out", 16),
        on("apu_with_equal_halves", 32),
        on("mi300a", 96),
    ],
)
def test_true_figures_from_each_source(total, driver):
    driver.occupy(compute=12 * GIB)
    assert ortrocm.devices()[0].integrated
    for source in ("sysfs", "rocm_smi", "hip"):
        assert figures(source) == (total - 12, total), source


@host("apu_with_a_large_pool")
@sanitized
def test_neither_a_containers_limit_nor_a_zfs_cache_takes_from_the_pool(driver, tmp_path):
    for folder, name in (("/sys/fs/cgroup", "max"), ("/sys/fs/cgroup/memory", "limit_in_bytes")):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"memory.{name}").write_text(f"{4 * GIB}\n")
    driver.occupy(compute=GIB)
    assert figures("sysfs") == figures("hip") == (95, 96)

    Path("/proc/meminfo").write_text(f"MemTotal: {124 << 20} kB\nMemAvailable: {2 << 20} kB\n")
    assert figures("sysfs") == (2, 96)
    stats = {"c_min": 4 * GIB, "c_max": 62 * GIB, "size": 60 * GIB, "compressed_size": 1}
    (tmp_path / "arcstats").write_text("".join(f"{k:31} 4    {v}\n" for k, v in stats.items()))
    gauge._ZFS_CACHE = str(tmp_path / "arcstats")
    gauge.gauge_of.cache_clear()
    ortrocm.devices()
    assert figures("sysfs") == (2 + 60 - 4, 96)


@host("apu_with_a_pool_above_ram")
def test_under_lxcfs_meminfo_is_not_the_machines(driver, tmp_path):
    driver.occupy(compute=GIB)
    Path("/proc/meminfo").write_text("MemTotal: 4194304 kB\nMemAvailable: 4000000 kB\n")
    mount = "91 80 0:45 /proc/meminfo /proc/meminfo rw,nosuid - fuse.lxcfs lxcfs rw,allow_other\n"
    (tmp_path / "mountinfo").write_text(mount)
    gauge._MOUNTS = str(tmp_path / "mountinfo")
    assert figures("sysfs") == figures("hip") == (123, 124)
