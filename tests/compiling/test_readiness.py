"""warm(), while_compiling and compile_stats()."""

import dataclasses
import sys

import pytest
from prometheus_client import CollectorRegistry

import ortrocm
from ortrocm.compiling import compile_cache
from ortrocm.metrics import Collector
from tests.models import rows
from tests.runs import options_with
from tests.support import CPU, MIGRAPHX, host, run

from .support import (
    check,
    cost,
    on_migraphx,
    saved,
    session,
    slow_compiles,
    split,
    stored,
    times,
    wait_for,
)


def counts(running):
    """Compiles, loads, kept programs, padded runs and runs on the CPU."""
    stats = dataclasses.astuple(running.compile_stats())
    return stats[:2] + stats[3:]


def metric(name):
    (registry := CollectorRegistry()).register(Collector())
    samples = (sample for family in registry.collect() for sample in family.samples)
    return [sample.value for sample in samples if sample.name == f"ortrocm_model_{name}_total"]


def test_warm_checks_its_shapes_on_any_provider():
    running = ortrocm.InferenceSession(times(2), providers=[CPU])
    running.warm(), running.warm({"x": (3, 8)}, {"x": [1, 8]})
    assert running.compile_stats() == ortrocm.CompileStats(0, 0, 0.0, 0, 0, 0)
    for shape in ((3, 9), (3,), (0, 8), (-1, 8), (2.0, 8), (True, 8), "3x8", 3, (2**50, 8)):
        with pytest.raises(ValueError, match=r"\bx\b"):
            running.warm({"x": shape})
    with pytest.raises(ValueError, match=r"warm\(\) names 'y', but the inputs are x"):
        running.warm({"y": (1, 8)})
    with pytest.raises(TypeError, match="takes dicts"):
        running.warm((1, 8))
    with pytest.raises(ValueError, match="""while_compiling='gpu' is neither "wait" nor "cpu\""""):
        ortrocm.InferenceSession(times(2), providers=[CPU], while_compiling="gpu")
    show = "import os; print(os.environ['ORTROCM_WHILE_COMPILING'])"
    command = ["-m", "ortrocm", "run", "--while-compiling", "cpu", sys.executable, "-c", show]
    assert run(sys.executable, *command).stdout == "cpu\n"


@on_migraphx
@host("two_radeons")
def test_warmed_programs_outlast_idling_and_other_shapes(driver, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_KEPT", 2)
    running = session(path := saved(times(2)), verify=False)
    with pytest.raises(ValueError, match="x"):
        running.warm({"x": (1, 8)}, {"x": (1, 9)})
    check(running, 2, rows(1))  # A program that is current already must be kept too.
    assert cost(lambda: running.warm(*({"x": (n, 8)} for n in (1, 2, 3)))) == (2, 0)
    assert counts(running) == (3, 0, 3, 0, 0)
    for count in (4, 5, 6) * 2:
        check(running, 2, rows(count))
    running._lifecycle.owner.trim_if_idle()
    assert cost(lambda: [check(running, 2, rows(n)) for n in (1, 2, 3, 1)]) == (0, 0)
    assert (metric("compiles"), metric("cache_loads")) == ([6], [3])
    assert metric("compile_seconds") == pytest.approx([running.compile_stats().seconds], abs=1e-3)
    assert running.compile_stats().seconds > 0
    running.close()
    assert (counts(running), driver.allocated) == ((6, 3, 0, 0, 0), [0, 0])

    with ortrocm.SessionPool(path, while_compiling="cpu") as pool:
        assert cost(lambda: pool.warm({"x": (7, 8)})) == (1, 1)
        assert cost(lambda: list(pool.map(None, [rows(7)] * 8))) == (0, 0)
        assert metric("cpu_runs") == [0, 0]


@on_migraphx
@host("radeon")
def test_the_cpu_answers_until_the_program_is_ready(tmp_path, driver, monkeypatch):
    monkeypatch.setenv("ORTROCM_WHILE_COMPILING", "cpu")
    quiet = options_with(log_severity_level=4)
    for batch, sizes in (("batch", (1, 2, 1)), (4, (4, 4, 4))):
        before, gemms, entries = driver.compiles, driver.gpu.gemms, len(stored()) + len(set(sizes))
        with slow_compiles(tmp_path):
            running = session(times(2, batch=batch), session_options=quiet)
            for count in sizes:
                check(running, 2, rows(count))
        assert (driver.gpu.gemms, running.compile_stats().cpu_runs) == (gemms, 3)
        # Nobody waits or runs meanwhile.
        wait_for(lambda n=entries: [path.suffix for path in stored()] == [""] * n)
        for count in sizes:
            check(running, 2, rows(count))
        assert (driver.gpu.gemms, running.compile_stats().cpu_runs) == (gemms + 3, 3)
        assert (driver.compiles - before, running.plan.provider) == (len(set(sizes)), MIGRAPHX)
        assert "while compiling: the CPU answers" in str(running.plan)
    wait_for(lambda: metric("cpu_runs") == [3])

    # Weights from memory reach no disk, and a model in pieces gets there too.
    entries = stored()
    for source in (times(6), split(2, 3)):
        running, gemms = ortrocm.InferenceSession(source, quiet), driver.gpu.gemms
        wait_for(lambda s=running, n=gemms: check(s, 6, rows()) or driver.gpu.gemms > n)
    assert (stored(), running.compile_stats().compiles) == (entries, 2)

    quiet.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    running = session(times(7), session_options=quiet)
    check(running, 7, rows())
    assert "runs wait, because session.disable_cpu_ep_fallback is set" in str(running.plan)
    assert running.compile_stats().cpu_runs == 0
