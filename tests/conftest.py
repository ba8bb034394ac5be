"""Runs each test that is marked `host` in a pytest process of its own, on that simulated host."""

import functools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile

import pytest

from tests.differential.watchdog import watchdog
from tests.simulator import launch
from tests.simulator.build import distribution
from tests.simulator.driver import Driver
from tests.simulator.requirements import unavailable

TIMEOUT = 240


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, which child processes would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "SIMULATED_HOST" not in os.environ:  # a simulated host has a compile cache of its own
        folder = tempfile.TemporaryDirectory(prefix="programs-")
        config.add_cleanup(folder.cleanup)
        os.environ["ORTROCM_CACHE_DIR"] = folder.name
        for name in ("ORT_MIGRAPHX_MODEL_CACHE_PATH", "ORT_MIGRAPHX_CACHE_DIR"):
            os.environ.pop(name, None)


def pytest_collection_modifyitems(config, items):
    build = distribution()
    with_rocm7 = config.getoption("--rocm7") or "SIMULATED_HOST" in os.environ
    for_others = [
        item
        for item in items
        if build not in _builds(item, default=[build]) or (_needs_rocm7(item) and not with_rocm7)
    ]
    config.hook.pytest_deselected(items=for_others)
    items[:] = [item for item in items if item not in for_others]
    for item in items:
        if item.get_closest_marker("host") and "SIMULATED_HOST" not in os.environ:
            item.setup = lambda: None  # fixtures belong to the inner process
            item.runtest = functools.partial(_run_on_host, item)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if a test is skipped")
    parser.addoption("--rocm7", action="store_true", help="also run the tests on the real ROCm 7")
    parser.addoption("--prefix", default="", help="a command that starts each test on its host")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def exact_shapes(request):
    """These folders count a program for each shape, or run short of memory through a large batch.

    A test among them that wants padding passes `pad=True`.
    """
    folders = "compiling loading memory pool providers pytest_plugin session sharing verification"
    folder = request.path.relative_to(request.config.rootpath).parts[1]
    if "SIMULATED_HOST" in os.environ and folder in folders.split():
        os.environ["ORTROCM_PAD"] = "0"


@pytest.fixture
def driver():
    return Driver.attach()


@pytest.fixture
def alive(capfd):
    """Fails a test that hangs. A long one calls this now and then, to restart the clock."""
    with capfd.disabled():  # what is captured would be lost with the process
        descriptor = os.dup(2)
    with watchdog(descriptor) as restart:
        yield restart
    os.close(descriptor)


@pytest.fixture
def under_stress(alive, driver):
    """For tests that provoke failures: a watchdog, a quiet log, and limits on tensors alone."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    driver.handle_workspace = 0


def _builds(item, default):
    marker = item.get_closest_marker("builds")
    return marker.args if marker else default


def _needs_rocm7(item):
    marker = item.get_closest_marker("host")
    return marker and marker.kwargs.get("rocm7")


def _run_on_host(item):
    if reason := unavailable():
        pytest.skip(reason)
    marker = item.get_closest_marker("host")
    options = {"env": {}, **marker.kwargs}
    if prepare := options.pop("prepare", None):
        options.update(prepare())
    options["env"] = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **options["env"]}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "",
        item.nodeid,
    ]
    command[:0] = shlex.split(item.config.getoption("--prefix"))
    with launch.simulated(*marker.args, command, **options) as process:
        result = subprocess.run(
            **process,
            cwd=item.config.rootpath,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
        )
    if result.returncode == 0 and (skip := re.search(r"SKIPPED \S+ \S+ (.*)", result.stdout)):
        pytest.skip(skip[1])
    if result.returncode != 0 or "1 passed" not in result.stdout:
        pytest.fail(f"exit status {result.returncode}\n{result.stdout}", pytrace=False)
