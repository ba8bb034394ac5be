"""The simulated ROCm 7 host on which these checks start their workers."""

import json
import re
import subprocess
import sys
import tempfile
import time

from tests.simulator import launch
from tests.simulator.build import CACHE

DEFAULT = "gfx1100"
_MARK = "Report: "


def worker_on(host, targets, module, *arguments, **variables):
    """A context that yields the `subprocess` arguments for `python -m module` on a new host."""
    # Most of a compile is LLVM's. ROCm's own cache of kernels, keyed by their source, outlives the
    # host here, so that a later check finds them. MIGraphX still does all its own work again.
    variables["AMD_COMGR_CACHE_DIR"] = str(CACHE / "kernels")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return launch.simulated(host, command, rocm7=targets, env=variables)


def report_of(worker, watch=lambda process: None):
    """Runs a worker, and returns what it gave to `report`. `watch` is called while it runs."""
    with worker as arguments, tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(**arguments, stdout=log, stderr=log) as process:
            while process.poll() is None:
                watch(process)
                time.sleep(0.02)
        log.seek(0)
        printed = log.read()
    if process.returncode != 0:
        sys.exit(f"{printed}The worker ended with status {process.returncode}.")
    return json.loads(re.search(f"{_MARK}(.*)", printed)[1])


def report(**facts):
    """The line is marked, since MIGraphX prints to stdout too."""
    print(f"{_MARK}{json.dumps(facts)}", flush=True)
