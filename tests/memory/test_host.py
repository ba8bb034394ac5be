import pytest

from ortrocm.memory import host
from ortrocm.sizes import GIB, MIB

V1_UNLIMITED = 9223372036854771712


def v2(folder, limit, used, high="max", inactive=0):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.high": high,
        f"{folder}/memory.current": used,
        f"{folder}/memory.stat": f"anon 1\ninactive_file {inactive}\nactive_file 7",
    }


def v1(folder, limit, used, inactive=0):
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": used,
        f"memory/{folder}/memory.stat": f"inactive_file 1\ntotal_inactive_file {inactive}",
    }


HYBRID = "5:cpu,cpuacct:/other\n4:memory:/docker/a\n0::/"
CASES = {
    "no limit": ("0::/a", v2("a", "max", GIB), 8 * GIB),
    "a limit above what the machine has": ("0::/a", v2("a", 64 * GIB, GIB), 8 * GIB),
    "a container": ("0::/", v2(".", GIB, 900 * MIB), 124 * MIB),
    "file pages": ("0::/", v2(".", GIB, 900 * MIB, inactive=300 * MIB), 424 * MIB),
    "memory.high": ("0::/a", v2("a", 4 * GIB, GIB, high=2 * GIB), GIB),
    "past memory.high": ("0::/a", v2("a", "max", 3 * GIB, high=2 * GIB), 0),
    "a pod's limit": ("0::/pod/a", v2("pod", 4 * GIB, 3 * GIB) | v2("pod/a", 4 * GIB, GIB), GIB),
    "v1": (HYBRID, v1("docker/a", 2 * GIB, GIB, inactive=GIB // 2), 1536 * MIB),
    "v1 with no limit": (HYBRID, v1("docker/a", V1_UNLIMITED, GIB), 8 * GIB),
    "v1 mounted as the root": (HYBRID, v1(".", 2 * GIB, GIB), GIB),
}


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_MEMINFO", str(tmp_path / "meminfo"))
    monkeypatch.setattr(host, "_OWN_CGROUPS", str(tmp_path / "own"))
    monkeypatch.setattr(host, "_CGROUPS", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("own", "files", "left"), CASES.values(), ids=CASES)
def test_half_of_what_the_machine_and_the_cgroups_leave_is_spare(kernel, own, files, left):
    meminfo = f"MemFree:   1 kB\nMemAvailable:    {8 * GIB // 1024} kB"
    for name, text in {"meminfo": meminfo, "own": own, **files}.items():
        (kernel / name).parent.mkdir(parents=True, exist_ok=True)
        (kernel / name).write_text(f"{text}\n")
    assert host.spare_bytes() == left // 2


def test_nothing_is_spare_where_nothing_can_be_read(kernel):
    assert host.spare_bytes() == 0
