"""The report of a hardware run, fit to attach to a public issue."""

import contextlib
import getpass
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

from ortrocm.doctor import wheels
from tests.support import cli


class Report:
    def __init__(self, path):
        self.path, self.results = path, []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.results.append(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self.results.append(report)

    def pytest_terminal_summary(self, terminalreporter):
        if self.path:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
            Path(self.path).write_text(anonymous("\n".join([*self._lines(), ""])))
            terminalreporter.write_line(f"The report is in {self.path}")

    def _lines(self):
        simulated = os.environ.get("SIMULATED_HOST")
        release = ".".join(map(str, wheels.rocm_release() or ["unknown"]))
        yield f"# ortrocm on {f'the simulated host {simulated}' if simulated else 'hardware'}\n"
        yield f"- ortrocm {importlib.metadata.version('ortrocm')}"
        yield f"- Python {platform.python_version()}"
        yield f"- {', '.join(map(str, wheels.owners()))}"
        yield f"- ROCm {release}, Linux {platform.release()}"
        for command in ("devices", "doctor"):
            yield f"\n## ortrocm {command}\n\n```\n{cli(command).stdout}```"
        yield "\n## Tests\n"
        for result in self.results:
            yield f"- {result.outcome}: {result.nodeid.rpartition('::')[2]}"
            yield from (f"  - {text}" for _, text in getattr(result, "user_properties", ()))
        for result in self.results:
            if result.failed:
                yield f"\n## {result.nodeid}\n\n```\n{result.longreprtext}\n```"


def anonymous(text):
    """Without the names of this machine, its user, their folders and programs, or GPU serials."""
    folders = {sys.prefix: "<venv>", os.getcwd(): "<checkout>", os.path.expanduser("~"): "<home>"}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, folders[folder]) if folder != "/" else text
    host = platform.node()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's uid may have no name
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        text = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", names[name], text, flags=re.I)
    text = re.sub(r"/home/[^/\s]+", "<home>", text)
    text = re.sub(r"pid \d+ \(.*?\):", "a process:", text)
    return re.sub(r"GPU-[0-9a-f]{16}", "GPU-<uuid>", text)
