"""A model's programs share their weights, and nothing that goes wrong with that reaches an answer.

The stand-in MIGraphX computes from the buffers that it has uploaded, so a wrong one would show.
"""

import json
import re
import resource

import numpy as np
import pytest
from onnx import helper, numpy_helper

import ortrocm
from ortrocm.compiling import compile_cache
from ortrocm.compiling.compiler import Compiler
from tests.differential.models import shifting
from tests.models import model, rows
from tests.runs import assert_shifted
from tests.simulator.hosts import MIB
from tests.support import host, in_threads, sanitized

from .support import UNSHARED, cache_root, cost, on_migraphx, saved, warnings_in

pytestmark = [on_migraphx, pytest.mark.usefixtures("under_stress")]
WIDE, WEIGHTS = 1024, 12 * MIB  # three of 4 MiB


def session(source=None, **keywords):
    source = source or saved(shifting(1, 2, 4, width=WIDE))
    return ortrocm.InferenceSession(source, pad=False, **keywords)


def cycle(running, counts):
    def run():
        for count in counts:
            feed = rows(count, WIDE)
            assert_shifted(running.run(None, feed)[0], feed["x"], 7)

    return cost(run)


def copies(running):
    return running.memory_usage().held // WEIGHTS


@sanitized
@host("radeon")
def test_weights_count_once_and_go_with_the_last_program(driver):
    with session(verify=False) as running:
        assert "weights: shared" in str(running.plan)
        cycle(running, [1, 2, 3, 4] * 2)
        assert (running.compile_stats().kept, copies(running)) == (4, 1)
        assert driver.gpu.allocated == running.memory_usage().held
        in_threads(lambda n: [(cycle(running, [1 + n]), running.trim()) for _ in range(3)], 4)
        assert copies(running) == 1
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)

    with session(memory_limit=WEIGHTS + 6 * MIB) as running:  # after a restart, from the notes
        assert cycle(running, [1, 2, 3, 4] * 3) == (0, 8)
        assert running.compile_stats().kept == 4


def warm(running, counts):
    return cost(lambda: running.warm(*({"x": (count, WIDE)} for count in counts)))


@sanitized
@host("radeon")
@pytest.mark.parametrize("given", [saved, bytes])
def test_programs_that_are_compiled_in_place_share_too(given, driver, caplog):
    source = given(shifting(1, 2, 4, width=WIDE))
    with session(source, memory_limit=2 * WEIGHTS + 8 * MIB) as running:
        assert warm(running, [1, 2, 3, 4])[0] == 4
        assert (running.compile_stats().kept, copies(running)) == (4, 1)
        assert cycle(running, [1, 2, 3, 4]) == (0, 0)
        assert "its own copy" not in str(running.plan)
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)
    assert not any("given way" in message for message in warnings_in(caplog))


@host("radeon")
def test_a_model_that_cannot_be_loaded_again_never_gives_a_new_program_up():
    running = session(path := saved(shifting(1, 2, 4, width=WIDE)), memory_limit="200MiB")
    warm(running, [1])
    path.write_bytes(b"another model")
    assert warm(running, [2]) == (1, 0)
    assert (cycle(running, [1, 2]), copies(running)) == ((0, 0), 2)
    assert "its own copy, because the model cannot be loaded again" in str(running.plan)


@host("radeon")
def test_the_plan_says_when_a_program_could_not_be_loaded_back():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**40, resource.RLIM_INFINITY))
    running = session()
    warm(running, [1])
    assert "its own copy" not in str(running.plan)
    warm(running, [2])
    assert copies(running) == 2
    assert "its own copy, because the size of files is limited" in str(running.plan)


@host("radeon")
def test_a_limit_with_no_room_for_a_compiles_copy_is_told(caplog):
    running = session(memory_limit=WEIGHTS + 7 * MIB)
    assert "a compile may unload the others" in str(running.plan)
    warm(running, [1, 2, 3])
    (message,) = warnings_in(caplog)
    assert "have given way" in message
    assert warm(running, [1, 2, 3])[0] == 0
    assert (running.compile_stats().kept, cycle(running, [1, 2, 3])) == (3, (0, 0))


@host("radeon", env={"ORTROCM_CACHE_DIR": "off"})
def test_a_program_that_does_not_load_back_costs_one_compile(monkeypatch):
    load = Compiler.load
    monkeypatch.setattr(Compiler, "load", lambda self, request, _: load(self, request, "/dev/null"))
    running = session(memory_limit="200MiB")
    assert warm(running, [1, 2, 3])[0] == 4
    assert (cycle(running, [1, 2, 3]), copies(running)) == ((0, 0), 3)
    assert "its own copy, because MIGraphX has failed to load what it saved" in str(running.plan)


@host("radeon")
def test_the_cache_may_serve_a_program_that_does_not_load_back(monkeypatch):
    running = session(memory_limit="200MiB")
    warm(running, [1])
    load, paths = Compiler.load, ["/dev/null"]

    def fail_once(self, request, path):
        return load(self, request, paths.pop() if paths else path)

    monkeypatch.setattr(Compiler, "load", fail_once)
    assert (warm(running, [2])[0], paths, copies(running)) == (1, [], 1)
    assert "its own copy" not in str(running.plan)


@host("radeon")
def test_a_wrong_or_missing_list_of_uploads_costs_only_a_load(driver):
    cycle(session(), [1, 2])
    notes = list(cache_root().glob("*/*/uploads.json"))
    assert len(notes) == 2

    def swapped(uploads):
        return [*uploads[:-2], *uploads[:-3:-1]]

    def shifted(uploads):
        return [uploads[-1], *uploads[1:]]

    for damage in (swapped, shifted, lambda _: None, lambda _: [[1e999, -1]], lambda _: []):
        for note in notes:
            note.write_text(json.dumps(damage(json.loads(note.read_text()))))
        with session() as running:
            assert cycle(running, [1, 2] * 3)[0] == 0
            assert copies(running) == 1
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)


@host("radeon")
def test_what_is_not_listed_is_not_shared(monkeypatch):
    weight = numpy_helper.from_array(np.eye(4, dtype=np.float32), "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["t"]), helper.make_node("Atan", ["t"], ["y"])]
    plan = session(model(nodes, ["n", 4], [weight])).plan
    assert "a copy for each program, because Atan is not known" in str(plan)
    with monkeypatch.context() as patch:
        patch.setenv("ORT_MIGRAPHX_EXHAUSTIVE_TUNE", "1")
        tuned = session()
    assert "because exhaustive tuning" in str(tuned.plan)
    cycle(tuned, [1, 2] * 2)
    assert copies(tuned) == 2
    first, second = session(), session()
    cycle(first, [1]), cycle(second, [2])
    first.close()
    cycle(second, [2])
    assert copies(second) == 1


@host("radeon", env=UNSHARED)
def test_nothing_thrashes_in_silence(caplog):
    running = session(memory_limit=2.5 * WEIGHTS)
    cycle(running, [1, 2, 3] * 8)
    (message,) = warnings_in(caplog)
    limit = re.search(r'the 3 shapes .* need memory_limit="(\w+)"', message)[1]
    roomy = session(memory_limit=limit)
    cycle(roomy, [1, 2, 3] * 2)
    assert cycle(roomy, [1, 2, 3] * 8) == (0, 0)
    for _ in range(6):
        cycle(roomy, [1, 2]), roomy.trim()
    assert not warnings_in(caplog)


@host("radeon")
def test_nine_shapes_in_turn_stay_loaded(caplog, monkeypatch):
    running = session()
    assert cycle(running, [*range(1, 10)] * 5)[1] <= 9
    assert not warnings_in(caplog)
    monkeypatch.setattr(compile_cache, "MOST_KEPT", 2)
    cycle(session(), [1, 2, 3, 4] * 6)
    assert "At most 2 are kept" in warnings_in(caplog)[0]


@host("radeon")
def test_a_model_that_cannot_fit_is_compiled_once(driver):
    running = session(memory_limit=WEIGHTS - 2 * MIB)
    for _ in range(3):
        with pytest.raises(ortrocm.OutOfMemoryError):
            cycle(running, [1])
    assert driver.compiles == 1


@host("radeon", env={"ORTROCM_CACHE_DIR": "off"})
def test_idleness_drops_no_program_that_would_have_to_be_compiled_again():
    running = session()
    cycle(running, [1, 2] * 2)
    running._lifecycle.owner.trim_if_idle()
    assert cycle(running, [1, 2]) == (0, 0)
    running.trim()
    assert running.compile_stats().kept == 1
