"""The cache runs Python inside the provider. The program's own Python must not be able to tell."""

import gc
import logging
import os
import signal
import threading

import onnxruntime
import pytest

import ortrocm
from ortrocm.compiling import compiler
from tests.differential.models import shifting
from tests.models import rows
from tests.runs import numbers, options_with, run
from tests.simulator.hosts import MIB
from tests.support import host, in_forked_child, python, sanitized

from .support import check, on_migraphx, session, slow_compiles, split, times, wait_for

pytestmark = [on_migraphx, host("radeon"), pytest.mark.usefixtures("under_stress")]


class Calling(logging.Handler):
    def __init__(self, function):
        super().__init__()
        self.emit = function


@pytest.fixture
def on_log():
    logger = logging.getLogger("ortrocm")
    logger.setLevel(logging.DEBUG)
    yield lambda function: logger.addHandler(Calling(function))
    logger.handlers.clear()


@pytest.fixture
def threads(on_log):
    """Those on which a log handler or a finalizer has run, with garbage that never runs out."""
    seen = set()

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            seen.add(threading.get_ident())
            if gc.get_threshold()[0] == 1:
                Garbage()

    on_log(lambda record: seen.add(threading.get_ident()))
    threshold = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(1, 1, 1)
    Garbage()
    yield seen
    gc.set_threshold(*threshold)


@sanitized
@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_log_handlers_and_finalizers_run_on_the_callers_thread(mode, threads, caplog):
    options = options_with(execution_mode=getattr(onnxruntime.ExecutionMode, mode))
    for source in (times(6, batch=4), split(2, 3)):
        check(session(source, session_options=options), 6, rows())
    assert threads == {threading.get_ident()}
    assert any(message.startswith("Compiled") for message in caplog.messages)
    assert gc.isenabled()


def test_so_they_do_while_a_run_evicts_another_model(threads, caplog):
    idle, busy = (ortrocm.InferenceSession(shifting(1, width=width)) for width in (2048, 16))
    idle.run(None, rows(1, 2048))
    ortrocm.set_process_limit(26 * MIB)
    run(busy, numbers(8))
    assert not idle.loaded
    assert threads == {threading.get_ident()}
    assert any(message.startswith("Unloading") for message in caplog.messages)


def test_a_log_handler_may_run_the_session_that_is_compiling(on_log):
    running, inner = session(times(2)), []

    def run_again(record):
        if record.getMessage().startswith("Compiling") and not inner:
            inner.append(rows(7))
            check(running, 2, rows(7))

    on_log(run_again)
    check(running, 2, rows(3))
    check(running, 2, inner[0])


def test_signal_handlers_wait_for_the_end_of_the_call(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(compiler, "LONG_COMPILE", 0)
    events = []

    def handler(number, frame):
        events.append("handled")
        raise TimeoutError  # an OSError, which the cache must not take for its own

    signal.signal(signal.SIGUSR1, handler)
    options = options_with(log_severity_level=4)
    with slow_compiles(tmp_path) as gate:

        def interrupt():
            wait_for(lambda: "That can take minutes" in caplog.text)
            os.kill(os.getpid(), signal.SIGUSR1)
            threading.Event().wait(0.6)
            events.append("compiled")
            gate.unlink()

        (other := threading.Thread(target=interrupt)).start()
        with pytest.raises(TimeoutError):
            session(times(2, batch=4), session_options=options)
    other.join()
    assert events == ["compiled", "handled"]
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_descriptors_stay_flat_under_gevent():
    counts = python("""if True:
        from gevent import monkey; monkey.patch_all()
        import gevent
        from tests.compiling.support import *
        from tests.support import open_descriptors
        running = session(times(2))
        for counts in (range(1, 4), range(4, 40)):
            jobs = [gevent.spawn(check, running, 2, rows(n)) for n in counts]
            gevent.joinall(jobs, raise_error=True)
            gevent.sleep(0.01)
            print(open_descriptors())
    """).split()
    assert counts[0] == counts[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_another_threads_compile_has_its_collector(on_log):
    inside, forked = threading.Event(), threading.Event()
    on_log(lambda record: gc.isenabled() or (inside.set(), forked.wait()))
    (other := threading.Thread(target=check, args=(session(times(2)), 2, rows()))).start()
    inside.wait()
    in_child = in_forked_child(gc.isenabled)
    forked.set()
    other.join()
    assert in_child is True
