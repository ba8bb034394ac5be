"""For users' own test suites: the `rocm` marker and the `rocm_gpu` and `rocm_strict` fixtures."""

import gc
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import pytest

from ortrocm import settings
from ortrocm.hardware import hip
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import survey, variables_for_only
from ortrocm.loading import registry
from ortrocm.memory import process_limit
from ortrocm.sharing import admission
from ortrocm.sizes import Limit, format_size

# The rest is for the display, and for what HIP and its libraries take in each worker.
_SHARED_OUT = Fraction(4, 5)
_PATIENCE = 60  # seconds


@dataclass(frozen=True)
class _Share:
    device: Device
    memory_limit: int


@dataclass
class _Watch:
    fallbacks: int
    passed: bool = False
    begun: bool = False
    # As the test begins. Sessions that wider fixtures have opened may grow, and may stay.
    sessions: set[int] = field(default_factory=set)
    other_bytes: int = 0

    def begin(self) -> None:
        if not self.begun:
            gc.collect()
            self.begun, self.sessions = True, set(registry.open_sessions())
            self.other_bytes = self._held_by_others()

    def fallback(self) -> str | None:
        count, self.fallbacks = self.fallbacks, registry.cpu_fallbacks.count
        if count == self.fallbacks:
            return None
        return f"A session fell back on the CPU: {registry.cpu_fallbacks.last}"

    def leak(self) -> str | None:
        gc.collect()
        size = self._held_by_others() - self.other_bytes
        left_open = len(set(registry.open_sessions()) - self.sessions)
        if size <= 0 and not left_open:
            return None
        amount = f"{format_size(size)} of GPU memory" if size > 0 else "GPU memory"
        return (
            f"The test leaks {amount}, and leaves {left_open} session(s) open. Close its "
            "sessions, and drop their IOBindings and device OrtValues."
        )

    def _held_by_others(self) -> int:
        earlier = (s for serial, s in registry.open_sessions().items() if serial in self.sessions)
        return process_limit.held() - sum(session.account.usage().held for session in earlier)


_WATCH = pytest.StashKey[_Watch]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ortrocm").addoption(
        "--rocm-required",
        action="store_true",
        help="fail tests that find no AMD GPU, or cannot use it",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rocm: needs an AMD GPU; see --rocm-required")
    if config.getoption("--rocm-required"):  # a GPU is no use to a build that cannot reach it
        changes = pytest.MonkeyPatch()
        changes.setenv("ORTROCM_REQUIRE_GPU", "1")
        config.add_cleanup(changes.undo)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("rocm") and not item.get_closest_marker("skip"):
        _need_gpu(item.config)
    if "rocm_strict" in getattr(item, "fixturenames", ()):
        item.stash[_WATCH] = _Watch(registry.cpu_fallbacks.count)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: Any, request: Any) -> None:
    # Fixtures of wider scope come first, so the test's own life starts here.
    if fixturedef.scope == "function" and (watch := request.node.stash.get(_WATCH, None)):
        watch.begin()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: Any) -> Generator[None, Any, None]:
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
        request.node.stash[_WATCH] = watch = _Watch(registry.cpu_fallbacks.count)
        watch.begin()


@pytest.fixture(scope="session")
def rocm_gpu(pytestconfig: pytest.Config) -> Iterator[_Share]:
    """This worker's `device` and reserved `memory_limit`, which its sessions then use together."""
    _need_gpu(pytestconfig)
    xdist = getattr(pytestconfig, "workerinput", {"workerid": "gw0", "workercount": 1})
    workers = xdist["workercount"]
    wanted = settings.session_settings(settings.Keywords(), {})
    if wanted.names_device:
        gpus = [survey().find(wanted.device, wanted.device_setting)]
    else:
        gpus = admission.candidates()
    position = int(xdist["workerid"].removeprefix("gw")) % workers % len(gpus)
    limit = process_limit.current()
    if not limit.explicit:
        neighbours = len(range(position, workers, len(gpus)))
        limit = Limit("the worker's share", share=_SHARED_OUT / neighbours)
    request = admission.Request([gpus[position]], limit, for_process=True, with_hip=False)
    admitted = admission.reserve(request, _PATIENCE)
    try:
        with pytest.MonkeyPatch.context() as changes:
            device = admitted.gpu.device
            if not hip.started():  # so that a hard-coded device 0, and PyTorch, follow
                for name, value in variables_for_only(admitted.gpu).items():
                    changes.setenv(name, value)
                (device,) = survey().devices
            changes.setenv("ORTROCM_DEVICE", str(device.index))
            changes.setenv("ORTROCM_PROCESS_LIMIT", str(admitted.booked))
            yield _Share(device, admitted.booked)
    finally:
        admitted.release()


def _need_gpu(config: pytest.Config) -> None:
    if not (found := survey()).gpus:
        if config.getoption("--rocm-required"):
            pytest.fail(f"--rocm-required is set. {found.describe()}", pytrace=False)
        pytest.skip(" ".join(found.describe().split()))
