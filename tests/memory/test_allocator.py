"""However ortrocm allocates, answers stay right and nothing else in the process can tell."""

import gc

import onnxruntime
import pytest

import ortrocm
from tests.differential import models
from tests.differential.models import shifting
from tests.runs import assert_shifted, left_behind, numbers, run, run_bound
from tests.simulator.hosts import MIB
from tests.support import AMD, amd_builds, host, in_threads, sanitized

pytestmark = [amd_builds, pytest.mark.usefixtures("under_stress")]


@host("radeon")
@sanitized
@pytest.mark.parametrize("kind", models.KINDS)
def test_four_threads_on_streams_that_finish_late(kind, driver, tmp_path):
    driver.late_streams = 1
    session = ortrocm.InferenceSession(models.source(kind, tmp_path))

    def work(thread):
        for turn in range(30):
            x = models.Input(1 + (7 * turn + thread) % 12, 16, variant=thread).array(kind)
            call = run_bound if turn % 5 == thread else run
            assert_shifted(call(session, x), x, models.SHIFTS[kind])
            if turn % 10 == thread:
                session.trim()

    in_threads(work, 4)


@host("radeon")
@sanitized
@pytest.mark.parametrize("end", ["closed", "dropped", "set_providers"])
def test_values_outlive_their_session(end, driver):
    baseline, x = left_behind(driver), numbers(2)
    session = ortrocm.InferenceSession(shifting(1))
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    (value,) = binding.get_outputs()
    if end == "closed":
        session.close()
    elif end == "set_providers":
        session.set_providers([AMD])
    else:
        session = None
    del binding
    gc.collect()
    with ortrocm.InferenceSession(shifting(2)) as other:
        run(other, numbers(2, seed=1))  # this would write over a block that had been given back
        assert_shifted(value.numpy(), x, 1)
        assert_shifted(other.run_with_ort_values(None, {"x": value})[0].numpy(), x, 3)
    del value, session
    assert (left_behind(driver), driver.bad_frees) == (baseline, 0)


def traces_of_stock(driver, options):
    """What a stock session reports, and what it asks of the driver."""
    before = driver.gpu.allocated, driver.gpu.allocations
    session = onnxruntime.InferenceSession(shifting(1), options, [AMD])
    for size in (3, 5, 12):
        assert_shifted(run(session, numbers(size)), numbers(size), 1)
    taken = driver.gpu.allocated - before[0], driver.gpu.allocations - before[1]
    return session.get_provider_options(), taken[0] // (4 * MIB), taken[1]


@host("radeon")
@pytest.mark.parametrize("options", ["its own", "ortrocm's", "env allocators"])
def test_a_stock_session_allocates_as_it_did_before_ortrocm(options, driver):
    stocks = onnxruntime.SessionOptions()
    if options == "env allocators":
        stocks.add_session_config_entry("session.use_env_allocators", "1")
    expected = traces_of_stock(driver, stocks)
    ortrocm.set_process_limit("16MiB")
    session = ortrocm.InferenceSession(shifting(1), stocks if options == "ortrocm's" else None)
    run(session, numbers(0.1))
    usage = session.memory_usage()
    assert traces_of_stock(driver, stocks) == expected
    assert session.memory_usage() == usage
    assert stocks.enable_mem_pattern


@host("radeon")
def test_the_provider_options_name_no_allocator():
    stock = onnxruntime.InferenceSession(shifting(1), providers=[AMD]).get_provider_options()[AMD]
    ours = ortrocm.InferenceSession(shifting(1)).get_provider_options()[AMD]
    assert ours.keys() == stock.keys()
    # MIGraphX quotes a path when it reports it, and ortrocm takes the quotes off.
    changed = {name for name in ours if ours[name] != stock[name].strip('"')}
    assert changed <= {"gpu_mem_limit", "migraphx_mem_limit", "arena_extend_strategy"}


@host("two_radeons")
@pytest.mark.parametrize("first", [0, 1])
def test_each_sessions_memory_is_on_its_own_gpu(first, driver):
    sessions = {n: ortrocm.InferenceSession(shifting(1), device=n) for n in (first, 1 - first)}
    for size, call in ((3, run), (6, run_bound)):
        for device, session in sessions.items():
            before, x = [gpu.allocations for gpu in driver.gpus[:2]], numbers(size)
            assert_shifted(call(session, x), x, 1)
            assert driver.gpus[device].allocations > before[device]
            assert driver.gpus[1 - device].allocations == before[1 - device]
