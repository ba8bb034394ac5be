"""The compiling process: what it spares its parent, and where the parent does without it."""

import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import ortrocm
from ortrocm.compiling import child
from ortrocm.hardware import libraries
from ortrocm.memory import host as host_memory
from ortrocm.sharing.holding import HIP_MEMORY
from ortrocm.sharing.ledger import current_models
from ortrocm.sizes import GIB, MIB
from tests.models import model, rows
from tests.runs import options_with
from tests.support import CPU, MIGRAPHX, host

from .support import (
    check,
    cost,
    finish,
    on_migraphx,
    session,
    slow_compiles,
    split,
    stored,
    times,
    wait_for,
    worker,
)

pytestmark = [on_migraphx, host("radeon")]


def compilers(parent=None):
    """The pids of a process's living compilers. Those of one that has died stay in the list."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            pid, name, state, ppid = stat.read_text().split()[:4]
        except (OSError, ValueError):
            continue
        if (name, ppid) == ("(ortrocm-compile)", str(parent or os.getpid())) and state != "Z":
            found.append(int(pid))
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def memory_files():
    targets = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    return [target for target in targets if "memfd:ortrocm" in target]


def widening():
    """Its scratch takes 1 MiB for each 128 rows, and all else next to nothing."""
    shapes = {"up": (8, 2048), "down": (2048, 8)}
    weights = [numpy_helper.from_array(np.ones(shape, "f"), name) for name, shape in shapes.items()]
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["t"]),
        helper.make_node("MatMul", ["t", "down"], ["y"]),
    ]
    return model(nodes, ["batch", 8], weights)


def when(condition, action):
    threading.Thread(target=lambda: (wait_for(condition), action()), daemon=True).start()


def test_a_ready_run_never_waits_and_one_compiles_at_a_time(tmp_path, driver):
    first = session(times(2), session_options=options_with(intra_op_num_threads=3), verify=False)
    second = session(times(3), verify=False)
    in_place = session(times(5), memory_limit="64MiB", verify=False)
    for count in (1, 2):
        check(first, 2, rows(count))
    answers = []
    with ThreadPoolExecutor(4) as threads, slow_compiles(tmp_path) as gate:
        waiting = [threads.submit(check, first, 2, rows(3)) for _ in range(2)]
        wait_for(lambda: driver.compiles == 3)
        waiting += [threads.submit(check, *each, rows(1)) for each in ((second, 3), (in_place, 5))]
        for count in (2, 1, 2, 1):  # The current program, one from the disk, and kept ones.
            check(first, 2, rows(count))
        for count in (3, 3, 1):  # There are two seats.
            first.run_async(None, rows(count), lambda y, n, _: answers.append(n), count)
        wait_for(lambda: answers)
        for wrong in (
            {"x": np.ones((4, 8))},
            {"x": np.ones((4, 9), "f")},
            {**rows(4), "z": rows()["x"]},
        ):
            with pytest.raises(InvalidArgument):
                first.run(None, wrong)
        time.sleep(0.3)
        assert (driver.compiles, len(compilers()), answers) == (3, 1, [1])
        assert not any(each.done() for each in waiting)
        gate.unlink()
    assert [each.result() for each in waiting] == [None] * 4
    wait_for(lambda: answers == [1, 3, 3])
    assert (driver.compiles, compilers(), memory_files()) == (5, [], [])

    with ThreadPoolExecutor(2) as threads, slow_compiles(tmp_path) as gate:
        waiting = [threads.submit(check, in_place, 5, rows(2))]
        wait_for(lambda: driver.compiles == 6)
        waiting += [threads.submit(check, second, 3, rows(2))]
        time.sleep(0.3)
        assert (driver.compiles, compilers()) == (6, [])
        gate.unlink()
    assert [each.result() for each in waiting] == [None] * 2


def test_ctrl_c_terminate_and_close_end_a_wait_and_the_compile_goes_on(tmp_path, driver):
    quiet = options_with(log_severity_level=4)

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with slow_compiles(tmp_path):
        when(compilers, interrupt)
        with pytest.raises(KeyboardInterrupt):
            session(times(2, batch=4), session_options=quiet)
        assert not compilers()

    # The first shape is waited for inside the provider, as is every shape of a model in pieces.
    whole, pieces = (session(each, session_options=quiet) for each in (times(6), split(2, 3)))
    for running, count, compiles in ((whole, 1, 1), (whole, 2, 1), (pieces, 1, 2)):
        before, options = driver.compiles, onnxruntime.RunOptions()
        with slow_compiles(tmp_path):
            when(lambda before=before: driver.compiles > before, interrupt)
            with pytest.raises(KeyboardInterrupt):
                running.run(None, rows(count))
            threading.Timer(0.2, setattr, (options, "terminate", True)).start()
            with pytest.raises(Fail, match="Exiting due to terminate flag being set to true"):
                running.run(None, rows(count), options)
        check(running, 6, rows(count))
        assert (driver.compiles - before, running.plan.provider) == (compiles, MIGRAPHX)

    with slow_compiles(tmp_path):
        when(compilers, whole.close)
        with pytest.raises(ortrocm.OrtRocmError, match="closed"):
            whole.run(None, rows(3))
        wait_for(lambda: not compilers() and not any(path.suffix for path in stored()))


def test_a_crash_costs_a_warning_and_the_cpu(driver, monkeypatch):
    driver.compiler_crash = signal.SIGSEGV
    with pytest.warns(ortrocm.CpuFallbackWarning, match="the compiler crashed.*SIGSEGV"):
        fixed = session(times(2, batch=4))
    check(fixed, 2, rows(4))

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Its exit status is then lost.
    driver.compiler_crash, running = signal.SIGABRT, session(times(3))
    with pytest.warns(ortrocm.CpuFallbackWarning, match="the compiler crashed.*SIGABRT"):
        check(running, 3, rows(4))
    assert (fixed.plan.provider, running.plan.provider) == (CPU, CPU)
    assert (driver.compiles, running.compile_stats().compiles) == (2, 1)

    monkeypatch.setattr(child, "PROGRAM", Path("/missing"))
    with pytest.raises(ortrocm.ProviderError, match="the compiler crashed"):
        session(times(3), require_gpu=True).run(None, rows(4))
    monkeypatch.undo()

    driver.compiler_crash, driver.compile_error = 0, 1
    with pytest.warns(ortrocm.CpuFallbackWarning, match='"the simulator was told to fail this'):
        check(session(times(4)), 4, rows())
    assert (driver.compiles, stored()) == (3, [])


def test_what_the_child_cannot_do_is_done_in_place(tmp_path, driver, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "ortrocm")
    running = session(times(2), verify=False)
    for count, program in enumerate(("/missing", "/bin/false"), 1):
        monkeypatch.setattr(child, "PROGRAM", Path(program))
        assert cost(lambda count=count: check(running, 2, rows(count))) == (1, 0)
    monkeypatch.undo()
    assert "/missing cannot be started" in caplog.text
    assert "it did not start" in caplog.text

    with slow_compiles(tmp_path) as gate:
        when(lambda: driver.compiles == 3, lambda: (os.kill(*compilers(), 9), gate.unlink()))
        check(running, 2, rows(3))
    assert "it was killed" in caplog.text
    assert (running.compile_stats().compiles, len(stored())) == (3, 3)

    # Its memory counts against the limit, and it never spills to the host.
    limit = 160 * MIB + HIP_MEMORY
    driver.skip_arithmetic, limited = 1, session(widening(), memory_limit=limit)
    driver.gpu.reset_peaks()
    before = driver.gpu.allocated
    for mebibytes in (101, 100):
        limited.run(None, rows(128 * mebibytes))
    assert "its memory does not fit" in caplog.text
    assert (driver.gpu.allocated_peak - before <= limit, driver.host_spills) == (True, 0)

    driver.skip_arithmetic, starts = 0, driver.starts
    driver.occupy(compute=ortrocm.memory_info().free - GIB // 2)
    check(running, 2, rows(4))
    assert (driver.starts, running.plan.provider) == (starts, MIGRAPHX)


def test_no_child_starts_on_a_host_that_is_short_of_memory(driver, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "ortrocm")
    running = session(times(2), pad=False, verify=False)
    check(running, 2, rows(1))
    for count, spare, children in ((2, 256 * MIB, 0), (3, 257 * MIB, 1)):
        monkeypatch.setattr(host_memory, "spare_bytes", lambda spare=spare: spare)
        starts = driver.starts
        check(running, 2, rows(count))
        assert driver.starts - starts == children
    assert "the host can spare only 256 MiB" in caplog.text


def test_no_child_starts_once_a_library_is_replaced(tmp_path):
    check(session(times(2)), 2, rows())
    (original,) = libraries.loaded("libmigraphx_c")
    copy, upgrade = (shutil.copy(original, tmp_path / name) for name in ("libmigraphx_c.so", "new"))
    program = f"""
import logging
logging.basicConfig(filename="{tmp_path}/log", level=logging.DEBUG)
running, driver = session(times(3), pad=False, verify=False), Driver.attach()
check(running, 3, rows(1))
os.replace("{upgrade}", "{copy}")
starts = driver.starts
assert cost(lambda: check(running, 3, rows(2))) == COMPILED
assert driver.starts == starts
"""
    finish(worker(program, LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {copy}"))
    assert f"{copy} has been replaced since" in (tmp_path / "log").read_text()


def test_what_fits_neither_in_the_child_nor_in_place_is_compiled_once(driver):
    driver.skip_arithmetic = 1
    running = session(widening(), memory_limit=300 * MIB, pad=False, verify=False)
    for _ in range(3):
        with pytest.raises(ortrocm.OutOfMemoryError, match="300 MiB"):
            running.run(None, rows(128 * 400))
        assert (driver.compiles, running.compile_stats().compiles) == (1, 1)

    # This fits, though not beside the child's HIP.
    running.run(None, rows(128 * 250))
    assert (driver.compiles, running.compile_stats().compiles) == (3, 3)
    assert running.plan.provider == MIGRAPHX


def test_the_child_gives_its_memory_up_to_a_run(tmp_path, driver, caplog):
    caplog.set_level(logging.INFO, "ortrocm")
    driver.skip_arithmetic = 1
    running, ready = session(widening(), memory_limit=200 * MIB + HIP_MEMORY), rows(128 * 100)
    for feed in (ready, rows(1)):
        running.run(None, feed)
    with ThreadPoolExecutor(1) as threads, slow_compiles(tmp_path) as gate:
        os.environ["SIMULATED_COMPILED_WAITS_FOR"] = os.environ.pop("SIMULATED_COMPILE_WAITS_FOR")
        waiting = threads.submit(running.run, None, rows(128 * 150))
        wait_for(lambda: driver.gpu.allocated > 150 * MIB)
        running.trim()
        assert compilers()
        running.run(None, ready)
        assert not compilers()
        gate.unlink()
        waiting.result()
    assert "its memory was needed" in caplog.text
    assert [model.row.shortages for model in current_models()] == [0]


def test_it_dies_with_its_parent_even_if_a_fork_lives_on(tmp_path, driver):
    program = f"""
running = session(times(2), while_compiling="cpu")
check(running, 2, rows())
if os.fork():
    Path("{tmp_path}/forked").touch()
wait_for(Path("{tmp_path}/over").exists)
os._exit(0)
"""
    with slow_compiles(tmp_path):
        parent = worker(program)
        wait_for(lambda: driver.compiles and (tmp_path / "forked").exists())
        (compiler,) = compilers(parent.pid)
        assert os.getsid(compiler) == compiler  # So the terminal's Ctrl-C does not reach it.
        parent.kill(), parent.wait()
        wait_for(lambda: not is_alive(compiler))
    (tmp_path / "over").touch()
    by_hand = subprocess.run([child.PROGRAM], capture_output=True, text=True, check=False)
    assert (by_hand.returncode, "ortrocm compile" in by_hand.stderr) == (2, True)


def test_a_child_is_told_every_inputs_shape():
    """The provider compiles unnamed open dimensions as 1, and then sets only those that differ."""
    other = helper.make_tensor_value_info("b", TensorProto.FLOAT, [None, 8])
    source = model([helper.make_node("Add", ["x", "b"], ["y"])], [None, 8], inputs=[other])
    running = session(source, verify=False)
    for count in (1, 3):
        feed = {**rows(3), "b": rows(count)["x"]}
        np.testing.assert_array_equal(running.run(None, feed)[0], feed["x"] + feed["b"])


def test_a_second_piece_is_never_compiled_under_the_firsts_key():
    running = session(split(2, 3), verify=False)
    check(running, 6, rows(1))
    owner = running._lifecycle.owner
    # As for a thread that made its forecast before another thread showed the second piece.
    job = owner.cache.forecast._job.with_shapes((("x", (5, 8)),))
    assert owner.steps.gate._start(owner, job) is None
