"""A ledger that is shared, damaged or out of reach."""

import ctypes
import errno
import json
import os
import random
import shutil
import stat
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortrocm
from ortrocm import _native
from ortrocm.sharing import claim, listing
from ortrocm.sharing.holding import HIP_MEMORY, Holding
from ortrocm.sharing.ledger import current_claims, current_models, open_ledger
from ortrocm.sharing.placement import Load
from ortrocm.sizes import GIB, MIB
from tests.models import chain
from tests.properties import seeded
from tests.sharing.workers import Worker, claim_files, hold, ledger
from tests.support import builds, cli, host

# Format 1, which later releases must go on reading.
STORED = (
    b"ortrocm-claim 1\n\x00\x00\x00\x40\x00\x00\x00\x00"
    b'{"gpu": "0000:03:00.0", "pid": 7, "pid_namespace": 9, "program": "serve.py", '
    b'"booked": 12884901888, "expected": 12884901888, "for_process": false}'
)


def reserve():
    return ortrocm.InferenceSession(chain(), memory_limit="5GiB", reserve=True)


def assert_placement_warns_and_reserving_raises(cause):
    with pytest.warns(RuntimeWarning, match=cause):
        assert ortrocm.InferenceSession(chain(), device="auto").plan.device
    assert ortrocm.InferenceSession(chain()).plan.device
    with pytest.raises(ortrocm.OrtRocmError, match=f"Cannot reserve.*{cause}"):
        reserve()


def test_a_listing_in_format_1_is_read_whole():
    (model,) = listing.decode((Path(__file__).parents[1] / "data/format-1.models").read_bytes())
    counts = {"shortages": 1, "unloads": 2, "compiles": 5}
    row = listing.Row(3, GIB, **counts, loaded=True, counted=True, name="faces")
    assert model.row == row
    assert (model.process, model.held, model.limit) == ((9, 7), 4096, GIB)


def test_the_stored_format():
    expected = claim.Claim("0000:03:00.0", 7, 9, "serve.py", 12 * GIB, 12 * GIB, held=GIB)
    assert claim.decode(STORED) == expected
    written = claim.encode(expected)
    assert written[:24] == STORED[:24]
    assert json.loads(written[24:]).items() >= json.loads(STORED[24:]).items()


@seeded
@given(st.integers(0, len(STORED)), st.integers(0, 30), st.binary(max_size=8))
def test_a_damaged_claim_is_refused_or_well_formed(start, length, noise):
    try:
        found = claim.decode(STORED[:start] + noise + STORED[start + length :])
    except ValueError:
        return
    assert str(found).isprintable()
    assert claim.decode(claim.encode(found)) == found


@builds("rocm")
@host("two_radeons")
def test_an_unreadable_claim_counts_while_it_is_held():
    path = ledger() / "other.claim"
    for content, cause in (
        (b"", "is not a claim"),
        (STORED[:-5], "is damaged"),
        (STORED.replace(b"12884901888", b"-1"), "is damaged"),
        (STORED[:24] + b"[" * 4000, "is damaged"),
        (STORED + b" " * 10**6, "is larger than"),
        (STORED.replace(b"claim 1", b"claim 2"), "has format 2"),
    ):
        descriptor = hold(path, content)
        assert_placement_warns_and_reserving_raises(cause)
        os.close(descriptor)
    assert "has format 2" not in cli("devices").stdout
    reserve()
    assert not path.exists()


@builds("rocm")
@host("radeon")
def test_truncating_a_sessions_own_claim_does_not_crash_it(driver):
    session = reserve()
    os.truncate(claim_files()[0], 0)
    session.close()
    assert (driver.gpu.allocated, claim_files()) == (0, [])


@builds("rocm")
@host("two_radeons")
def test_a_stopped_lock_holder_costs_a_bounded_wait(driver):
    hold(ledger() / "other.claim", STORED)
    hold(ledger())
    refused = Worker(memory_limit="1GiB", reserve=True)
    with pytest.warns(RuntimeWarning, match="stopped process"):
        assert ortrocm.InferenceSession(chain(), device="auto").plan.device.index == 1
    assert "Cannot reserve memory" in str(refused.outcome())


@builds("rocm")
@pytest.mark.parametrize(
    "cause",
    [
        pytest.param("Read-only", marks=host("two_radeons", shm="ro")),
        pytest.param("No space", marks=host("two_radeons", shm="size=4k")),
    ],
)
def test_a_folder_that_cannot_be_written(cause):
    if cause == "No space":
        Path("/dev/shm/filler").write_bytes(bytes(4096))
    assert_placement_warns_and_reserving_raises(cause)
    assert not claim_files()


@builds("rocm")
@host("two_radeons")
def test_a_default_folder_that_is_not_private_is_refused(tmp_path, monkeypatch):
    ledger().symlink_to(tmp_path)
    assert_placement_warns_and_reserving_raises("Cannot use the ledger")
    assert not list(tmp_path.iterdir())
    ledger().unlink()

    reserve()
    assert stat.S_IMODE(ledger().stat().st_mode) == 0o700
    ledger().chmod(0o777)
    assert_placement_warns_and_reserving_raises("chmod 700")

    # The simulated host has one user, so the process takes another's id instead.
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    Path("/dev/shm/ortrocm-1234").mkdir(0o700)
    assert_placement_warns_and_reserving_raises("belongs to uid 0")


@builds("rocm")
@host("radeon")
def test_links_and_pipes_in_the_folder_are_not_followed(tmp_path):
    hold(tmp_path / "target", STORED)
    ledger().mkdir(0o700)
    (ledger() / "link.claim").symlink_to(tmp_path / "target")
    os.mkfifo(ledger() / "pipe.claim")
    (ledger() / "folder.claim").mkdir()
    assert reserve().plan.limit == 5 * GIB
    assert (tmp_path / "target").read_bytes() == STORED


@builds("rocm")
@host("radeon")
def test_a_shared_folder(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("ORTROCM_LEDGER_DIR", f'"{tmp_path}"')
    os.umask(0o077)
    session = reserve()
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.*")}
    assert modes == {".claim": 0o644, ".models": 0o644}
    session.close()
    hold(tmp_path / "other.claim", STORED)
    with pytest.raises(ortrocm.OutOfMemoryError, match=r"pid 7 \(serve.py\): 12 GiB reserved"):
        reserve()
    assert not ledger().exists()


def test_the_allocator_reads_the_same_bookings_as_placement(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTROCM_LEDGER_DIR", str(tmp_path))
    draw = random.Random(0)
    with open_ledger() as ledger:
        holdings = []
        for pid in range(1, 20):
            for for_process in [pid % 3 == 0, False, False]:
                sizes = [draw.choice([0, draw.randrange(2**40)]) for _ in range(2)]
                booked = sizes[0] or int(for_process)
                program = '"booked": 7, "for_process": true'
                made = claim.Claim(f"g{pid % 2}", pid, 9, program, booked, 0, for_process, sizes[1])
                holdings.append(ledger.record(made))
        claims = [each for each in ledger.read()[0] if each.gpu == "g0"]
    for pid in (6, 8):
        load = Load(None, 0, None, claim.folded(claims, (9, pid)), 0)
        assert _native.Bookings(str(tmp_path), "g0", 9, pid).outstanding() == load.promised > 0
    for holding in holdings:
        holding.release()


@seeded
@given(st.integers(0, 700), st.integers(0, 30), st.binary(max_size=8))
def test_a_damaged_listing_raises_nothing(start, length, noise):
    row = listing.Row(3, loaded=True, counted=True, name="\u00e9" * 200)
    whole = listing.encode_header(claim.decode(STORED), GIB) + bytes(8) + listing.encode_row(row)
    (model,) = listing.decode(whole)
    assert (model.pid, model.limit, model.held, model.row.name) == (7, GIB, 0, "\u00e9" * 131)
    assert len(listing.decode(whole[:start] + noise + whole[start + length :])) <= 1


def test_a_session_that_ends_in_the_midst_of_a_change_leaves_the_sums_right(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTROCM_LEDGER_DIR", str(tmp_path))
    with open_ledger() as ledger:
        first = Holding(ledger, "g", GIB, GIB)

        class Interrupting(int):  # as the collector does, or a signal handler
            def __rmul__(self, sign):
                first.release()
                return sign * int(self)

        second = Holding(ledger, "g", Interrupting(2 * GIB), 0)
    assert [each.booked for each in current_claims()[0]] == [2 * GIB]
    second.release()
    assert not list(tmp_path.iterdir())


@builds("rocm")
@host("radeon")
def test_stored_claims_count_against_a_reservation():
    ortrocm.InferenceSession(chain()).close()  # it makes the ledger's folder
    old_booking = STORED.replace(b"false", b"true")
    old_session = STORED.replace(b"12884901888", b"0")
    for number, content in enumerate((old_booking, old_session)):
        hold(ledger() / f"0000:03:00.0-7-{number}.claim", content)
    with pytest.raises(
        ortrocm.OutOfMemoryError, match=r"\(serve.py\): 12 GiB reserved, 1 GiB held"
    ):
        reserve()
    left = 16 * GIB - HIP_MEMORY - 11 * GIB
    limit = ortrocm.InferenceSession(chain()).plan.limit
    assert limit == pytest.approx(left, abs=8 * MIB)


@builds("rocm")
@host("radeon")
def test_a_booking_is_put_back_when_its_files_are_removed():
    def keep_the_gil(session):  # as a long compile does
        ctypes.PyDLL(None).sleep(200)

    def remove_the_ledger():  # The claim may be back before its folder has gone.
        try:
            shutil.rmtree(ledger())
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise

    holder = Worker(memory_limit="12GiB", reserve=True, name="kept", afterwards=keep_the_gil)
    holder.outcome()
    before = current_claims(), current_models()
    assert [model.row.name for model in before[1]] == ["kept"]
    for remove in (remove_the_ledger, lambda: claim_files()[0].unlink()) * 2:
        remove()
        deadline = time.monotonic() + 60
        while (current_claims(), current_models()) != before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    with pytest.raises(ortrocm.OutOfMemoryError, match="12 GiB reserved"):
        reserve()
    holder.kill()

    own = ortrocm.InferenceSession(chain(), memory_limit="12GiB", reserve=True)
    remove_the_ledger()
    with pytest.raises(ortrocm.OutOfMemoryError, match="12 GiB reserved"):
        reserve()
    own.close()
    assert [path.name for path in ledger().iterdir()] == ["created"]


def test_reservations_give_an_emptied_ledger_time_to_fill_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTROCM_LEDGER_DIR", str(tmp_path))
    with open_ledger() as ledger:
        ledger.wait_if_new()
        assert time.time() - (tmp_path / "created").stat().st_mtime >= 0.24
        monkeypatch.setattr(time, "sleep", pytest.fail)
        os.utime(tmp_path / "created", (0, time.time() + 3600))  # the clock has been set back
        ledger.wait_if_new()
