"""Builds of MIGraphX's provider differ in their options, their faults and their allocations."""

import threading

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import ortrocm
from tests.compiling import support as cache
from tests.differential import models
from tests.models import chain, model, rows
from tests.simulator.plugin import stock
from tests.simulator.plugin.build import untested_build
from tests.simulator_contract import gpu
from tests.support import MIGRAPHX, builds, host, in_threads

pytestmark = builds("migraphx", "plugin")


def on_untested_build(test):
    return builds("plugin")(host("radeon", prepare=untested_build)(test))


def doubling():
    return model([helper.make_node("Add", ["x", "x"], ["y"])], ["batch", "width"])


def check(session, *shapes):
    for shape in shapes:
        cache.check(session, 2, rows(*shape))


@on_untested_build
def test_a_build_that_misses_a_new_width_still_gets_the_right_program(driver, caplog):
    on_stock = stock.Session(doubling())
    assert [on_stock.run(None, rows(1, width))[0].shape for width in (4, 8)] == [(1, 4)] * 2

    session = cache.session(doubling())
    assert cache.cost(lambda: check(session, (1, 4), (2, 4), (1, 4))) == (2, 0)  # no trial yet
    assert cache.warnings_in(caplog) == []
    check(session, (1, 8), (257, 8), (2, 8))
    assert cache.cost(lambda: check(session, (1, 4), (1, 4), (1, 8))) == (0, 2)
    (warning,) = cache.warnings_in(caplog)
    assert "runs the old program when an input's width changes" in warning

    binding = session.io_binding()
    for width in (4, 8, 4):
        binding.bind_cpu_input("x", rows(1, width)["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == (2 * rows(1, width)["x"]).tolist()


@on_untested_build
def test_threads_that_race_with_several_widths_get_their_own_programs(alive):
    session, start = cache.session(doubling()), threading.Barrier(3)

    def run(number):
        for _ in range(10):
            start.wait(60)
            check(session, (1, 4 + number))

    in_threads(run, 3)


@host("radeon")
def test_a_tested_build_is_not_tried():
    session = cache.session(doubling())
    assert cache.cost(lambda: check(session, (1, 4), (1, 8))) == (2, 0)


@builds("migraphx")
@host("radeon")
def test_a_sound_build_from_elsewhere_is_tried_once(monkeypatch, caplog):
    monkeypatch.setattr(onnxruntime, "get_build_info", lambda: "git-commit-id=0123456789")
    session = cache.session(doubling())
    assert cache.cost(lambda: check(session, (1, 4), (1, 8))) == (2 + 2, 0)
    assert cache.cost(lambda: check(session, (1, 16))) == (1, 0)
    assert cache.warnings_in(caplog) == []


def answer_to_an_input_that_is_still_being_written(driver):
    """The program queues the input's upload on its own stream, and runs without waiting."""
    driver.late_streams = 1
    stream, buffer = gpu.new_stream(), gpu.malloc(4)
    session = cache.session(
        doubling(), {"has_user_compute_stream": "1", "user_compute_stream": str(stream)}
    )
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [1, 1], buffer)
    binding.bind_output("y")
    session.run_with_iobinding(binding)  # a compile would wait for every stream
    gpu.copy_later(buffer, gpu.pinned(7), stream, gpu.TO_DEVICE)
    session.run_with_iobinding(binding)
    return session, stream, binding.copy_outputs_to_cpu()[0].item()


@on_untested_build
def test_the_callers_stream_is_passed_on(driver):
    session, stream, answer = answer_to_an_input_that_is_still_being_written(driver)
    assert answer == 14
    assert session.get_provider_options()[MIGRAPHX]["user_compute_stream"] == str(stream)
    assert "allocator: onnxruntime, because the caller's stream" in str(session.plan)


@host("radeon")
def test_a_build_that_lacks_the_callers_stream_waits_for_it(driver):
    session, _, answer = answer_to_an_input_that_is_still_being_written(driver)
    assert answer == 14
    assert "runs wait for that stream" in str(session.plan)
    with pytest.raises(ValueError, match="user_compute_stream='mine'"):
        cache.session(doubling(), {"user_compute_stream": "mine"})


@host("radeon")
def test_the_forks_options_reach_a_build_that_has_them_and_harm_none(caplog):
    given = {"migraphx_max_dynamic_batch": "8", "migraphx_hip_graph_enable": "1"}
    session = cache.session(chain(), given, require_gpu=True)
    cache.check(session, 1, rows())
    reported = session.get_provider_options()[MIGRAPHX]
    if stock.devices():
        assert (reported["max_dynamic_batch"], reported["hip_graph_enable"]) == ("8", "1")
        assert "allocator: onnxruntime, because a captured graph" in str(session.plan)
    else:
        assert "lacks migraphx_hip_graph_enable, migraphx_max_dynamic_batch" in caplog.text


@on_untested_build
def test_a_build_that_preloads_its_cache_folder_gets_none(tmp_path, monkeypatch):
    path, folder = tmp_path / "model.onnx", str(tmp_path)
    path.write_bytes(cache.times(2))
    onnxruntime.InferenceSession(path, stock.attached(cache_dir=folder)).run(None, rows())
    path.write_bytes(cache.times(3))
    stale = onnxruntime.InferenceSession(path, stock.attached(cache_dir=folder))
    cache.check(stale, 2, rows())

    session = cache.session(path, {"cache_dir": folder})
    cache.check(session, 3, rows())
    assert session.get_provider_options()[MIGRAPHX]["cache_dir"] == folder
    cache.check(ortrocm.InferenceSession(path, stock.attached(cache_dir=folder)), 3, rows())
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_DIR", folder)
    assert cache.start(path, 3) == cache.LOADED


@on_untested_build
def test_a_limit_is_not_called_enforced_where_the_guard_sees_only_a_part(driver):
    with pytest.warns(RuntimeWarning, match="1 GiB is not enforced.*hipMallocAsync"):
        session = ortrocm.InferenceSession(chain(), memory_limit="1GiB")
    session.run(None, rows())
    assert not session.plan.enforced
    assert session.memory_usage().held < driver.allocated[0]


@on_untested_build
def test_where_nodes_may_not_wait_for_their_kernels_subgraphs_keep_stocks_allocator(driver):
    driver.late_streams = 1
    assert "a subgraph" in str(ortrocm.InferenceSession(models.loop()).plan)
    plain = ortrocm.InferenceSession(chain(8, 3))
    assert "allocator: ortrocm" in str(plain.plan)
    in_threads(lambda n: [cache.check(plain, 1, {"x": rows()["x"] + n}) for _ in range(20)], 3)


@builds("plugin")
@host("radeon")
def test_what_cpu_control_flow_costs_is_said():
    assert "cpu_control_flow" not in str(ortrocm.InferenceSession(chain()).plan)
    with pytest.warns(RuntimeWarning, match="hip_graph_enable has no effect"):
        session = cache.session(cache.split(2, 3), {"hip_graph_enable": "1"})
    assert "Cast, Greater, If, Loop and Scan then run on the CPU" in str(session.plan)


@builds("plugin")
@host("radeon", prepare=lambda: untested_build("in_memory"))
def test_it_is_said_once_that_neither_cache_serves_a_build_with_an_unknown_call(tmp_path, caplog):
    path = cache.saved(cache.times(3))
    for _ in range(2):
        assert cache.start(path, 3, options={"cache_dir": str(tmp_path)}) == cache.COMPILED
    (warning,) = cache.warnings_in(caplog)
    assert "set_external_initializer, which ortrocm cannot follow" in warning
    assert "The provider's own cache, which you have set, stays off too" in warning
