"""python -m benchmarks [NAME...]"""

import argparse
import itertools
import subprocess
import sys

from tests.simulator import parts
from tests.simulator.launch import simulated

RELEASES = ("system", "5.7.1", "7.0.2")
# Each benchmark's runs: a simulated host, and a release of rocm_smi.
RUNS = {
    "probe": list(itertools.product(("radeon", "four_shuffled"), RELEASES)),
    "overhead": [("radeon", "system")],
    "memory": [("radeon", "system")],
    "many_sessions": [("radeon", "system")],
    "placement": [("eight_instincts", "system")],
    "scaling": [("eight_instincts", "system")],
}

parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
names = parser.parse_args().names or list(RUNS)
if unknown := set(names) - set(RUNS):
    parser.error(f"no benchmark is called {', '.join(unknown)}")
for name in names:
    for host, release in RUNS[name]:
        if not (library := parts.rocm_smi(release)):
            print(f"\n{name}: skipped, because the {release} rocm_smi is not installed")
            continue
        print(f"\n{name}, on the simulated host {host}, rocm_smi: {release}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        libraries = [] if release == "system" else [library.parent]
        with simulated(host, command, libraries=libraries) as process:
            subprocess.run(**process, check=True)
