"""reserve=True."""

import gc
import itertools
import json
import os
import random
import re
import signal
import time

import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf

import ortrocm
from ortrocm.sharing.holding import HIP_MEMORY
from ortrocm.sharing.ledger import Ledger, current_claims, current_models
from ortrocm.sizes import GIB, MIB
from tests.models import chain, mebibytes, rows
from tests.sharing.workers import Worker, claim_files, context, ledger, started_together
from tests.support import (
    CPU,
    IDLE_HIP,
    NO_GUARD,
    amd_builds,
    builds,
    cli,
    host,
    open_descriptors,
    sanitized,
)


def reserved(size, model=None, **arguments):
    return ortrocm.InferenceSession(
        model or chain(256), memory_limit=size, reserve=True, **arguments
    )


@amd_builds
@host("two_radeons")
def test_of_eight_workers_six_run_and_two_are_told_who_holds_what(driver):
    driver.skip_arithmetic = 1
    workers, outcomes = started_together(
        8, device="auto", memory_limit="4GiB", reserve=True, run=200
    )
    refusals = [error for error in outcomes if isinstance(error, ortrocm.OutOfMemoryError)]
    assert [gpu.gemms for gpu in driver.gpus[:2]] == [3, 3]
    assert [plan.limit for plan in outcomes if plan not in refusals] == [4 * GIB] * 6
    assert isinstance(refusals[0], Fail)
    # 3.5 GiB are left, less what HIP holds for each worker that has started it by then.
    assert re.search(r"4 GiB wanted, [23](\.\d+)? GiB can be booked", str(refusals[0]))
    for worker, outcome in zip(workers, outcomes, strict=True):
        assert (f"pid {worker.process.pid} " in str(refusals[1])) == (outcome not in refusals)


@amd_builds
@host("radeon")
@sanitized
def test_allocated_memory_counts_once_and_other_limits_leave_the_rest_alone(driver):
    driver.skip_arithmetic = 1
    first = reserved("10GiB")
    for step in (lambda: None, lambda: first.run(None, mebibytes(512)), first.trim):
        step()
        assert [claim.held for claim in current_claims()[0]] == [driver.gpu.allocated]
        left = 6 * GIB - (driver.gpu.held - driver.gpu.allocated)  # less HIP's own
        with ortrocm.InferenceSession(chain()) as other:
            assert other.plan.limit == pytest.approx(left, abs=IDLE_HIP)
            assert "reserved by others" in str(other.plan)
        left = 6 * GIB - 512 * MIB - (driver.gpu.held - driver.gpu.allocated)
        reserved(left).close()
        with pytest.raises(ortrocm.OutOfMemoryError) as refusal:
            reserved(left + MIB)
        assert refusal.value.requested == left + MIB


@amd_builds
@host("radeon")
@pytest.mark.parametrize("limit", ["auto", "8GiB"])
def test_a_session_leaves_alone_a_booking_that_is_made_after_it(limit, driver):
    driver.skip_arithmetic = 1
    earlier = ortrocm.InferenceSession(chain(256), memory_limit=limit)
    earlier.run(None, mebibytes(1))
    with reserved(15 * GIB), pytest.raises(ortrocm.OutOfMemoryError, match="15 GiB reserved"):
        earlier.run(None, mebibytes(512))
    earlier.run(None, mebibytes(512))


@builds("rocm")
@host("radeon", env=NO_GUARD)
def test_without_the_guard_the_arenas_memory_counts_twice_and_never_overbooks(driver):
    driver.skip_arithmetic = 1
    first = reserved("10GiB", allocator="onnxruntime")
    first.run(None, mebibytes(1024))
    with pytest.raises(ortrocm.OutOfMemoryError):
        reserved("5GiB")
    reserved("2GiB")


@builds("rocm")
@host("radeon")
def test_a_reserved_limit_is_refused_and_never_lowered(driver):
    driver.occupy(graphics=12 * GIB)
    with pytest.raises(ortrocm.OutOfMemoryError, match=r"(?s)4 GiB free.*No room came in 0\.2 s"):
        reserved("50%", reserve_timeout=0.2)
    with pytest.raises(ortrocm.OutOfMemoryError, match="more than an empty GPU gives"):
        reserved("100%", reserve_timeout=float("inf"))


@builds("rocm")
@host("two_radeons", env={"ORTROCM_RESERVE": "1", "ORTROCM_MEMORY_LIMIT": "10GiB"})
def test_it_waits_for_a_killed_holder_under_another_mask():
    holder = Worker(env={"HIP_VISIBLE_DEVICES": "1"})
    address = holder.outcome().device.pci_address
    waiter = Worker(env={"HIP_VISIBLE_DEVICES": "0,1"}, device=1, reserve_timeout=60)
    assert waiter.outcome(timeout=1) is None
    holder.kill()
    assert waiter.outcome().device.pci_address == address
    assert len(claim_files()) == 1


@amd_builds
@host("radeon")
def test_a_claim_ends_with_its_session():
    gc.disable()
    session = reserved("10GiB")
    session.set_providers()
    session.run(None, rows(1, 256))
    assert len(claim_files()) == 1
    session.close()
    descriptors = open_descriptors()
    assert not claim_files()

    with pytest.raises(InvalidProtobuf) as caught:
        reserved("10GiB", b"not a model")
    assert not claim_files(), f"{caught.value!r} keeps the claim"

    binding = reserved("10GiB").io_binding()
    assert len(claim_files()) == 1
    del binding
    assert (claim_files(), open_descriptors()) == ([], descriptors)

    moved = reserved("10GiB")
    moved.set_providers([CPU])
    assert not claim_files()


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("child", ["lives on", "exits"])
def test_a_forked_child_neither_keeps_nor_ends_the_claim(child):
    def fork(session):
        read, write = os.pipe()
        if (pid := os.fork()) == 0:
            session.close()
            gc.collect()
            os.write(write, b".")
            time.sleep(30 if child == "lives on" else 0)
            os._exit(0)
        os.read(read, 1)
        return pid

    parent = Worker(memory_limit="10GiB", reserve=True, then=fork)
    pid = parent.outcome()
    with pytest.raises(ortrocm.OutOfMemoryError):
        reserved("10GiB")
    parent.process.kill()
    reserved("10GiB", reserve_timeout=5)
    if child == "lives on":
        os.kill(pid, signal.SIGKILL)


@builds("rocm")
@host("two_radeons")
def test_devices_shows_the_claims(driver):
    driver.handle_workspace = 0
    _sessions = [reserved("5GiB", device=1), ortrocm.InferenceSession(chain(256))]
    found = json.loads(cli("devices", "--json").stdout)["devices"]
    assert [(c["pid"], c["reserved"], c["held"]) for gpu in found for c in gpu["claims"]] == [
        (os.getpid(), 0, driver.allocated[0]),
        (os.getpid(), 5 * GIB, driver.allocated[1]),
    ]
    assert "5 GiB reserved, 2 MiB held" in cli("devices").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reserve": True}, "books the memory_limit"),
        ({"reserve": True, "memory_limit": "none"}, "books the memory_limit"),
        ({"reserve": "5GiB"}, "neither true nor false"),
        ({"reserve_timeout": -1}, "0 or more seconds"),
        ({"reserve_timeout": float("nan")}, "0 or more seconds"),
        ({"reserve_timeout": "soon"}, "number of seconds"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ortrocm.InferenceSession(chain(), **arguments)


@amd_builds
@host("radeon")
def test_hips_own_memory_is_booked_too(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    alone = Worker(memory_limit=16 * GIB - 512 * MIB - HIP_MEMORY + MIB, reserve=True)
    assert "more than an empty GPU gives" in str(alone.outcome())
    all_booked = context.Barrier(7)

    def fill(session):
        all_booked.wait(100)
        session.run(None, mebibytes(970))
        return session.memory_usage().peak

    _, outcomes = started_together(8, memory_limit="1950MiB", reserve=True, then=fill)
    (refusal,) = (each for each in outcomes if isinstance(each, Exception))
    assert "beside HIP's own 142 MiB" in str(refusal)
    assert all(peak > 1940 * MIB for peak in outcomes if peak is not refusal)
    assert driver.gpu.hip_own == 7 * HIP_MEMORY
    assert [claim.booked for claim in current_claims()[0]] == [1950 * MIB] * 7


@builds("rocm")
@host("radeon")
def test_memory_that_comes_and_goes_while_the_ledger_is_read_is_not_booked(driver, monkeypatch):
    driver.skip_arithmetic = 1
    driver.occupy(compute=8 * GIB)
    first, read = reserved("6GiB"), Ledger.read

    def read_during_a_run(self):
        monkeypatch.undo()
        first.run(None, mebibytes(1024))
        claims = read(self)
        first.unload()
        return claims

    monkeypatch.setattr(Ledger, "read", read_during_a_run)
    with pytest.raises(ortrocm.OutOfMemoryError):
        reserved("3GiB")


@builds("rocm")
@host("radeon")
def test_a_thousand_sessions_take_no_more_descriptors_than_a_few(driver, tmp_path):
    driver.handle_workspace = 0  # a thousand of rocBLAS's would not fit
    (path := tmp_path / "model.onnx").write_bytes(chain())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def made(count):
        kinds = itertools.cycle([{}, {"memory_limit": "8MiB", "reserve": True}])
        return [ortrocm.InferenceSession(path, options, **next(kinds)) for _ in range(count)]

    sessions = made(2)
    descriptors = open_descriptors()
    sessions += made(998)
    assert open_descriptors() == descriptors
    assert [model.held for model in current_models()] == [s.memory_usage().held for s in sessions]
    claims = current_claims()[0]
    assert sorted(claim.booked for claim in claims) == [0, 500 * 8 * MIB]
    assert sum(claim.held for claim in claims) == driver.gpu.allocated

    (listing,) = ledger().glob("*.models")
    size = listing.stat().st_size
    del sessions[:10]
    sessions += made(10)
    assert (len(current_models()), listing.stat().st_size) == (1000, size)


@builds("rocm")
@host("two_radeons")
def test_thirty_two_workers_killed_as_they_book_unload_and_reload_never_overbook(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    for node in (0, 1):
        driver.occupy(node, compute=12 * GIB)
    chance = random.Random(4)
    reloads = context.RawValue("q")
    sizes, granted = {}, {}

    def start():
        size = chance.randint(1, 6) * 100

        def unload_and_reload(session):
            while True:
                session.run(None, mebibytes(size // 2 - 4))  # nearly all of its booking
                reloads.value += 1
                time.sleep(0.2)
                session.unload()
                time.sleep(0.1)

        setting = chance.choice(["ORTROCM_MEMORY_LIMIT", "ORTROCM_PROCESS_LIMIT"])
        env = {setting: f"{size}MiB", "ORTROCM_RESERVE": "1", "ORTROCM_RESERVE_TIMEOUT": "200"}
        sizes[Worker(device="auto", env=env, afterwards=unload_and_reload)] = size * MIB

    for _ in range(32):
        start()
    grants = most = 0
    while grants < 40 or reloads.value < 80:
        time.sleep(chance.random() / 10)
        for worker in sizes:
            if outcome := worker.outcome(timeout=0):
                assert isinstance(outcome, ortrocm.Plan), outcome
                granted[worker], grants = outcome.device.index, grants + 1
        # From what the workers were told and what the driver saw, and not from the ledger. HIP
        # takes less for itself when the GPU is nearly full. See Process in state.h.
        for gpu in (0, 1):
            hip = {process[0]: process[9 + gpu] for process in driver.processes}
            there = [worker for worker in granted if granted[worker] == gpu]
            most = max(most, sum(sizes[w] + hip[w.process.pid] for w in there))
        victim = chance.choice(list(granted if granted and chance.random() < 0.3 else sizes))
        victim.kill()
        del sizes[victim]
        granted.pop(victim, None)
        start()
    for worker in sizes:
        worker.kill()
    assert 2.5 * GIB <= most <= 4 * GIB - 200 * MIB
    assert (current_claims(), [path.name for path in ledger().iterdir()]) == (([], []), ["created"])
