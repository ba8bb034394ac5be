"""Shapes that come back, and shapes that do not."""

import os
import signal
import threading

import numpy as np
import onnxruntime
import pytest

import ortrocm
from ortrocm import metrics
from ortrocm.compiling import compile_cache, compiler
from tests.models import rows
from tests.simulator.hosts import MIB
from tests.support import NO_GUARD, host, in_threads

from .support import (
    COMPILED,
    LOADED,
    UNSHARED,
    check,
    cost,
    on_migraphx,
    session,
    slow_compiles,
    split,
    start,
    stored,
    times,
    wait_for,
    warnings_in,
)

pytestmark = on_migraphx
WIDE = 2048  # a weight of 16 MiB


def published_compiles():
    return [model.row.compiles for model in metrics.current_models()]


def cycle(running, counts, factor=2, width=8):
    return cost(lambda: [check(running, factor, rows(count, width)) for count in counts])


@host("radeon")
def test_shapes_that_come_back_are_free(driver):
    with session(times(2)) as running:
        assert cycle(running, [1, 2, 3] * 20) == (3, 3)
        assert published_compiles() == [3]
        running.unload()
        assert cycle(running, [1, 4]) == (1, 1)
        assert published_compiles() == [4]

        many = list(range(1, compile_cache.MOST_KEPT + 1))
        cycle(running, many * 2)
        assert cycle(running, many) == (0, 0)
        cycle(running, [99, *many[1:], 99])
        assert cycle(running, [*many[1:], 99, many[0]]) == LOADED
    assert driver.gpu.allocated == 0

    with session(split(2, 3)) as running:
        assert cost(lambda: [check(running, 6, rows(n)) for n in [1, 2] * 5]) == (4, 4)


@host("radeon")
@pytest.mark.parametrize(("folder", "limit"), [(None, "200MiB"), ("off", "200MiB"), ("off", None)])
def test_a_program_that_is_not_stored_is_kept_from_the_start(folder, limit, monkeypatch):
    if folder:
        monkeypatch.setenv("ORTROCM_CACHE_DIR", folder)
    monkeypatch.setattr(compile_cache, "MOST_KEPT", 3)
    running = ortrocm.InferenceSession(times(2), pad=False, memory_limit=limit)
    assert cycle(running, [1, 2, 3] * 3) == (3, 0)
    cycle(running, [4, 5])
    assert (running.compile_stats().kept, cycle(running, [3, 4, 5])) == (3, (0, 0))
    running.trim()
    assert running.compile_stats().kept == 1


@host("radeon", env=UNSHARED)
def test_kept_programs_give_way(driver):
    source, weight = times(2, width=WIDE), 16 * MIB

    def programs(running):
        return running.memory_usage().held // weight

    def run(running, counts):
        return cycle(running, counts, width=WIDE)

    with session(source, memory_limit=2.5 * weight) as running:
        assert run(running, [1, 2, 3] * 3)[0] == 3
        assert programs(running) == 2
        driver.skip_arithmetic = 1
        running.run(None, rows(1024, WIDE))  # its input and its output need the room
        driver.skip_arithmetic = 0
        assert driver.gpu.allocated_peak <= 2.5 * weight

    running = session(source)
    run(running, [1, 2, 3])
    assert programs(running) == 1  # none has come back yet
    run(running, [1, 2, 3])
    assert programs(running) == 3
    running.trim()
    assert programs(running) == 1

    run(running, [1, 2, 3])
    ortrocm.set_process_limit(2.5 * weight)
    assert programs(running) == 2
    assert start(source, 2, rows(1, WIDE)) == LOADED
    assert programs(running) == 1
    ortrocm.set_process_limit("none")

    run(running, [1, 2, 3])
    driver.occupy(compute=driver.gpu.total - driver.gpu.held - 8 * MIB)
    assert start(source, 2, rows(1, WIDE)) == LOADED
    assert programs(running) == 1  # a tenth of what is free has no room for another
    assert [(m.row.shortages, m.row.unloads) for m in metrics.current_models()] == [(0, 0)]
    assert (driver.host_spills, driver.bad_frees) == (0, 0)

    driver.occupy(compute=0)
    before = stored(), driver.compiles
    with pytest.raises(ortrocm.OutOfMemoryError):
        start(source, 2, rows(1, WIDE), memory_limit=weight // 2)
    assert (stored(), driver.compiles) == before  # the entry is not taken for a damaged one


@host("radeon", env=NO_GUARD)
def test_without_the_guard_none_is_kept_since_none_could_give_way():
    assert cycle(session(times(2)), [1, 2] * 3) == (2, 4)


@host("radeon")
def test_threads_and_bindings_get_the_answers_for_their_own_shapes(driver):
    driver.late_streams = 1
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    running, answers = session(times(2), session_options=options), {}

    def work(number):
        feed = rows(1 + number)
        for _ in range(15):
            if number % 2:
                check(running, 2, feed)
                continue
            binding = running.io_binding()
            binding.bind_cpu_input("x", feed["x"])
            binding.bind_output("y")
            running.run_with_iobinding(binding)
            np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * feed["x"])
            running.trim()

    in_threads(work, 4)
    feeds = [rows(count) for count in (1, 2, 3) * 3]
    for number, feed in enumerate(feeds):
        running.run_async(None, feed, lambda out, key, _: answers.update({key: out}), number)
    wait_for(lambda: len(answers) == len(feeds))
    for number, feed in enumerate(feeds):
        np.testing.assert_array_equal(answers[number][0], 2 * feed["x"])
    assert (driver.compiles, driver.bad_frees) == (4, 0)


@host("radeon")
def test_a_session_is_told_of_many_shapes_and_of_a_long_compile(
    tmp_path, driver, caplog, monkeypatch
):
    monkeypatch.setattr(compiler, "LONG_COMPILE", float("inf"))
    running = session(times(2))
    cycle(running, list(range(1, compiler.MANY_SHAPES)) * 3)
    assert not warnings_in(caplog)
    cycle(running, range(1, 3 * compiler.MANY_SHAPES))
    (message,) = warnings_in(caplog)
    assert "10 different shapes, lately x=10x8" in message
    assert "Give the inputs a few fixed sizes" in message
    cycle(session(times(2)), range(1, 3 * compiler.MANY_SHAPES))  # all from the cache
    assert not warnings_in(caplog)

    monkeypatch.setattr(compiler, "LONG_COMPILE", 0)
    (path := tmp_path / "100%s.onnx").write_bytes(times(3, batch=4))
    with slow_compiles(tmp_path):

        def interrupt():
            wait_for(lambda: caplog.records)
            os.kill(os.getpid(), signal.SIGINT)

        (other := threading.Thread(target=interrupt)).start()
        with pytest.raises(KeyboardInterrupt):
            session(path)
    other.join()
    assert warnings_in(caplog) == [
        f"MIGraphX is compiling {path} for x=4x8. That can take minutes."
    ]
    assert threading.enumerate() == [threading.main_thread()]

    driver.compile_error = 1
    running.disable_fallback()
    with pytest.raises(ortrocm.ProviderError, match="told to fail this compile"):
        running.run(None, rows(50))
    driver.compile_error = 0
    assert cycle(running, [50]) == COMPILED
