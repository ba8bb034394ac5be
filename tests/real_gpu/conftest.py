import pytest

from tests.real_gpu.report import Report


def pytest_addoption(parser):
    parser.addoption("--report", help="write a report of the run to this file")


def pytest_configure(config):
    config.pluginmanager.register(Report(config.getoption("--report")))


@pytest.fixture
def note(request):
    """Puts a line in the report."""
    return lambda text: request.node.user_properties.append(("note", text))
