"""For users' own test suites: the `rocm` marker and the `rocm_gpu` and `rocm_strict` fixtures."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ortrocm import settings
from ortrocm.hardware.discovery import survey
from ortrocm.loading import registry
from ortrocm.pytest_plugin import budget, share, summary
from ortrocm.pytest_plugin.strict import Watch
from ortrocm.pytest_plugin.usage import Meter

_WATCH = pytest.StashKey[Watch]()
_METER = pytest.StashKey[Meter]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ortrocm").addoption(
        "--rocm-required",
        action="store_true",
        help="fail tests that find no AMD GPU, or cannot use it",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "rocm(max_memory=None, max_compiles=None): needs an AMD GPU (see --rocm-required), and "
        "fails if it holds more GPU memory, or has MIGraphX compile more programs",
    )
    if not hasattr(config, "workerinput"):  # pytest-xdist's workers report to their controller
        config.pluginmanager.register(summary.Summary())
    if config.getoption("--rocm-required"):  # a GPU is no use to a build that cannot reach it
        changes = pytest.MonkeyPatch()
        changes.setenv("ORTROCM_REQUIRE_GPU", "1")
        config.add_cleanup(changes.undo)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("skip"):
        return
    if marked := item.get_closest_marker("rocm"):
        _check_marker(item)
        _need_gpu(item.config)
    if strict := "rocm_strict" in getattr(item, "fixturenames", ()):
        item.stash[_WATCH] = Watch(registry.cpu_fallbacks.count)
    if marked or strict:
        item.stash[_METER] = Meter()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: Any, request: Any) -> None:
    # Fixtures of wider scope come first, so the test's own life starts here.
    if fixturedef.scope == "function" and (watch := request.node.stash.get(_WATCH, None)):
        watch.begin()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: Any, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    if _METER in item.stash and (call.when != "setup" or call.excinfo):
        _settle_budget(item, call)
    report = (yield).get_result()
    if not (watch := item.stash.get(_WATCH, None)) or not report.passed:
        return
    problem = None
    if report.when == "call":
        problem = watch.fallback()
        watch.passed = not problem
    elif watch.passed:  # a failed test's traceback keeps its sessions
        item.funcargs.clear()  # pytest keeps the fixtures' values a moment longer
        problem = watch.fallback() or watch.leak()
    if problem:
        report.outcome, report.longrepr = "failed", problem


@pytest.fixture
def rocm_strict(request: pytest.FixtureRequest) -> None:
    """Fails a test that falls back on the CPU, or leaves ortrocm's GPU memory allocated."""
    if _WATCH not in request.node.stash:  # through getfixturevalue(), once the test has begun
        request.node.stash[_WATCH] = watch = Watch(registry.cpu_fallbacks.count)
        watch.begin()
    if _METER not in request.node.stash:
        request.node.stash[_METER] = Meter()


@pytest.fixture(scope="session")
def rocm_gpu(pytestconfig: pytest.Config) -> Iterator[share.Share]:
    """This worker's `device` and reserved `memory_limit`, which its sessions then use together."""
    _need_gpu(pytestconfig)
    yield from share.booked(pytestconfig)


def _check_marker(item: pytest.Item) -> None:
    try:
        budget.of(item)
    except (TypeError, ValueError) as mistake:
        raise pytest.fail.Exception(str(mistake), pytrace=False) from None


def _settle_budget(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """A breach becomes the test's own exception, so that xfail and other plugins see it as one."""
    usage = item.stash[_METER].stop()
    del item.stash[_METER]
    summary.record(item, usage)
    if not call.excinfo and (breaches := "\n".join(budget.of(item).breaches(usage))):
        try:
            pytest.fail(breaches, pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()


def _need_gpu(config: pytest.Config) -> None:
    if setting := settings.cpu_setting(None):
        problem = f"{setting}=cpu keeps sessions off the GPU."
    elif not (found := survey()).gpus:
        problem = found.describe()
    else:
        return
    if config.getoption("--rocm-required"):
        pytest.fail(f"--rocm-required is set. {problem}", pytrace=False)
    pytest.skip(" ".join(problem.split()))
