"""python -m benchmarks [NAME...]"""

import argparse
import subprocess
import sys

from tests.simulator import parts
from tests.simulator.launch import simulated

HOSTS = {
    "probe": "radeon",
    "overhead": "radeon",
    "memory": "radeon",
    "placement": "eight_instincts",
    "scaling": "eight_instincts",
}

parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(HOSTS))
names = parser.parse_args().names or list(HOSTS)
if unknown := set(names) - set(HOSTS):
    parser.error(f"no benchmark is called {', '.join(unknown)}")
for name in names:
    for release in ("system", "5.7.1", "7.0.2") if name == "probe" else ("system",):
        if not (library := parts.rocm_smi(release)):
            print(f"\n{name}: skipped, because the {release} rocm_smi is not installed")
            continue
        print(f"\n{name}, on the simulated host {HOSTS[name]}, rocm_smi: {release}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        libraries = [] if release == "system" else [library.parent]
        with simulated(HOSTS[name], command, libraries=libraries) as process:
            subprocess.run(**process, check=True)
