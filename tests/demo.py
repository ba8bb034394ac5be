"""The main job, on the simulated host that this runs on: list the GPUs, then bench MiniLM.

`nox -s demo` runs it. It fails unless the session is on the GPU, has its limit, and took its
figures from the given source.
"""

import argparse
import re
import sys

from ortrocm.sizes import format_size
from tests.models import minilm, tokens
from tests.simulator.driver import Driver
from tests.support import AMD, cli


def show(*arguments):
    """Runs ortrocm and prints its output. ONNX Runtime's log is shown only after a failure."""
    result = cli(*arguments)
    shown = f"$ ortrocm {' '.join(arguments)}\n{result.stdout}"
    print(shown.replace(minilm(), "all-MiniLM-L6-v2.onnx"), flush=True)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}ortrocm ended with status {result.returncode}.")
    return result.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=("hip", "rocm_smi"))
    source = parser.parse_args().source

    print("The GPUs are simulated, so the timings say nothing about AMD hardware.\n")
    driver = Driver.attach()
    driver.occupy(compute=driver.gpu.total // 4)  # another program
    show("devices")
    shapes = [f"--shape={name}=1x16" for name in tokens(1, 16)]
    report = show("bench", minilm(), "--memory-limit=512MiB", *shapes)
    print(f"The kernel driver handed out at most {format_size(driver.gpu.peak)}, with HIP's own.\n")

    for expected in (f"^{AMD} on GPU 0", f"free of .*, from {source}$", "limit: 512 MiB"):
        if not re.search(expected, report, re.MULTILINE):
            sys.exit(f"The report has no line like {expected!r}.")


if __name__ == "__main__":
    main()
