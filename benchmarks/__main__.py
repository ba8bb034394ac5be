"""python -m benchmarks [NAME...]"""

import argparse
import itertools
import subprocess
import sys

from tests.simulator import parts
from tests.simulator.build import distribution
from tests.simulator.launch import simulated

RADEON, INSTINCTS = [("radeon", "system")], [("eight_instincts", "system")]
# For each build of ONNX Runtime, each benchmark's runs: a simulated host, and a rocm_smi release.
RUNS = {
    "rocm": {
        "memory": RADEON,
        "steady_shapes": RADEON,
        "overhead": RADEON,
        "creation": RADEON,
        "many_models": RADEON,
        "many_sessions": RADEON,
        "placement": INSTINCTS,
        "scaling": INSTINCTS,
    },
    "migraphx": {
        "overhead": RADEON,
        "creation": RADEON,
        "compile_cache": RADEON,
        "checked_runs": RADEON,
        "answer_rule": RADEON,
        "padding": RADEON,
        "padding_proof": RADEON,
        # Beside the ROCm provider, ortrocm loads only the rocm_smi that the provider links.
        "probe": list(itertools.product(("radeon", "four_shuffled"), parts.ROCM_SMI_RELEASES)),
    },
}

known = list(dict.fromkeys(itertools.chain(*RUNS.values())))
parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
names = parser.parse_args().names
if unknown := set(names) - set(known):
    parser.error(f"no benchmark is called {', '.join(unknown)}")
if not (runs := RUNS.get(build := distribution())):
    parser.error("the benchmarks need onnxruntime-rocm or onnxruntime-migraphx")
for name in names or runs:
    if name not in runs:
        print(f"\n{name}: not for the {build} build of ONNX Runtime")
    for host, release in runs.get(name, ()):
        print(f"\n{name}: {build}, the simulated host {host}, rocm_smi {release}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        libraries = [] if release == "system" else [parts.rocm_smi(release).parent]
        with simulated(host, command, libraries=libraries) as process:
            subprocess.run(**process, check=True)
