import contextlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortrocm import variables
from ortrocm.hardware.device import parse_device
from ortrocm.settings import Keywords, guard_enabled, ledger_folder, process_limit, session_settings
from ortrocm.sizes import GIB, MIB, format_size, parse_limit
from tests.differential.watchdog import watchdog
from tests.properties import seeded

TOTAL = 16 * GIB


def bytes_of(value):
    return parse_limit(value, "memory_limit").bytes_of(TOTAL)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (MIB, MIB),
        (np.int64(GIB), GIB),
        (2e9, 2 * 10**9),
        ("2e9", 2 * 10**9),
        ("2000000000.0", 2 * 10**9),
        ("6GiB", 6 * GIB),
        ("6_000_000_000", 6 * 10**9),
        ("6000000000 bytes", 6 * 10**9),
        ("6 gigabytes", 6 * 10**9),
        ("1 mebibyte", MIB),
        ("6 gigs", 6 * GIB),
        ("50 percent", 8 * GIB),
        ("\ufeff\u201c6GiB\u201d", 6 * GIB),
        ("6 gb", 6 * 10**9),
        ("6G", 6 * GIB),
        ("6gi", 6 * GIB),
        ("512Mi", 512 * MIB),
        ("512MB", 512 * 10**6),
        ("1.5 GiB", 3 * GIB // 2),
        ("6\N{NO-BREAK SPACE}GiB", 6 * GIB),
        (" '6GiB'\r\n", 6 * GIB),
        ('" 50 % "', 8 * GIB),
        ("100%", TOTAL),
        (0.25, 4 * GIB),
        (np.float32(0.25), 4 * GIB),
        ("0.25", 4 * GIB),
        (1.0, TOTAL),
    ],
)
def test_spellings(value, expected):
    assert bytes_of(value) == expected


def test_auto_and_none():
    auto, none = parse_limit("AUTO", "x"), parse_limit(" None ", "x")
    assert (auto.explicit, auto.unlimited) == (False, False)
    assert (none.explicit, none.unlimited) == (False, True)


@pytest.mark.parametrize(
    "value",
    [
        *("6 gorillas", "", "GiB", "1 2GB", "6GiB6", "0x10", "nan", float("nan"), float("inf")),
        *(-1, "-6GiB", "101%", "0%", "1,5GB", "1,000,000,000", "80", 80, 1, 0, 1.5, "1023KiB"),
        *("0.001%", "6__000_000", "_6GiB", "6 gigabits"),
    ],
)
def test_junk_names_the_setting_and_a_right_spelling(value):
    with pytest.raises(ValueError, match=r'memory_limit.*"6GiB"'):
        bytes_of(value)


@pytest.mark.parametrize("value", [True, b"6GiB", [GIB]])
def test_wrong_types(value):
    with pytest.raises(TypeError, match="memory_limit"):
        bytes_of(value)


@seeded
@given(
    number=st.integers(2, 10**6),
    unit=st.sampled_from([("MB", 10**6), ("GB", 10**9), ("MiB", MIB), ("Gi", GIB), ("M", MIB)]),
    case=st.sampled_from([str.lower, str.upper, str]),
    space=st.sampled_from(["", " ", "\t"]),
    quote=st.sampled_from(["", "'", '"']),
)
def test_case_spaces_and_quotes_do_not_matter(number, unit, case, space, quote):
    text = f"{space}{quote}{number}{space}{case(unit[0])}{quote}{space}"
    assert bytes_of(text) == number * unit[1]


@seeded
@given(st.text("0123456789.,eE+-% gGmMiIbB'") | st.text() | st.floats() | st.integers())
def test_any_value_is_refused_or_is_at_least_a_mebibyte(value):
    with contextlib.suppress(ValueError):
        size = bytes_of(value)
        assert size is None or MIB <= size < 2**64


@seeded
@given(st.integers(MIB, 2**50))
def test_printed_sizes_read_back(size):
    assert bytes_of(format_size(size)) == pytest.approx(size, rel=0.005)


def test_keyword_then_option_then_environment(monkeypatch):
    monkeypatch.setenv("ORTROCM_MEMORY_LIMIT", '"3GiB"')
    monkeypatch.setenv("ORTROCM_DEVICE", "3")
    options = {"gpu_mem_limit": "2GiB", "device_id": "2"}
    found = [
        session_settings(Keywords(memory_limit="1GiB", device=1), options),
        session_settings(Keywords(), options),
        session_settings(Keywords(), {}),
    ]
    assert [(s.limit.size, int(s.device)) for s in found] == [(n * GIB, n) for n in (1, 2, 3)]


@pytest.mark.parametrize("empty", ["", " ", '""'])
def test_an_empty_variable_is_unset(monkeypatch, empty):
    for name in ("MEMORY_LIMIT", "DEVICE", "REQUIRE_GPU", "GUARD", "PROCESS_LIMIT"):
        monkeypatch.setenv(f"ORTROCM_{name}", empty)
    found = session_settings(Keywords(), {})
    assert (found.limit.explicit, found.device, found.require_gpu) == (False, None, False)
    assert guard_enabled()
    assert process_limit().unlimited


@pytest.mark.parametrize("value", ["0", str(2**64 - 1)])
def test_onnx_runtimes_spellings_of_no_limit(value):
    assert session_settings(Keywords(), {"gpu_mem_limit": value}).limit.unlimited


@pytest.mark.parametrize("variable", ["ORTROCM_MEMORY_LIMIT", "ORTROCM_REQUIRE_GPU"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "80")
    with pytest.raises(ValueError, match=variable):
        session_settings(Keywords(), {})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("ORTROCM_MEM_LIMIT", "MEMORY_LIMIT"),
        ("ORTROCM_GPU_MEM_LIMIT", "MEMORY_LIMIT"),
        ("ORTROCM_MAX_MEMORY", "MEMORY_LIMIT"),
        ("ORTROCM_LIMIT", "MEMORY_LIMIT"),
        ("ortrocm_memory_limit", "MEMORY_LIMIT"),
        ("ORT_ROCM_MEMORY_LIMIT", "MEMORY_LIMIT"),
        ("ORTROCM_DEVICE_ID", "DEVICE"),
        ("ORTROCM_GPU", "DEVICE"),
        ("ORTROCM_REQUIREGPU", "REQUIRE_GPU"),
        ("ORTROCM_CACHE", "CACHE_DIR"),
    ],
)
def test_a_misspelt_variable_is_named_once_with_the_right_spelling(monkeypatch, typed, meant):
    monkeypatch.setenv(typed, "1")
    with pytest.warns(RuntimeWarning, match=f"'{typed}' is ignored. Did you mean ORTROCM_{meant}"):
        session_settings(Keywords(), {})
    session_settings(Keywords(), {})  # a second warning would fail the test


def test_other_variables():
    assert "ORTROCM_UNLOAD_AFTER" in variables.complaint("ORTROCM_COLOUR")
    for name in ("ORT_ROCM_TUNABLE_OP_ENABLE", "ORTROCM_SERVICE_HOST", "ORTROCM_PORT_80_TCP"):
        assert variables.complaint(name) is None


def test_every_variable_that_is_read_is_known(monkeypatch):
    read = set()
    monkeypatch.setattr(os.environ, "get", lambda name, default=None: read.add(name) or default)
    session_settings(Keywords(), {}), process_limit(), guard_enabled(), ledger_folder()
    monkeypatch.undo()
    ours = {name for name in read if name.startswith("ORTROCM_")}
    assert "ORTROCM_GUARD" in ours
    assert not any(map(variables.complaint, ours))


def test_long_texts_are_refused_without_backtracking():
    """Each took minutes at this length, so the watchdog is the check, and no clock."""
    digits, spaces = "1" * 300_000 + "!", "cuda" + " " * 300_000 + "!"
    with watchdog(2):
        with pytest.raises(ValueError, match="has 300001 characters"):
            parse_limit(digits, "memory_limit")
        with pytest.raises(TypeError, match="number of seconds"):
            session_settings(Keywords(unload_after=digits), {})
        with pytest.raises(ValueError, match="does not name a GPU"):
            parse_device(spaces)
