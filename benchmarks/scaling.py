"""The pool's dispatcher, on simulated GPUs that are busy for 5 ms a request."""

import json
import os

from tests.simulator.driver import Driver
from tests.support import cli

for gpu in Driver.attach().gpus:
    gpu.gemm_us = 5000
for count in (4, 8):
    os.environ["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(count)))
    report = json.loads(cli("bench", "--all-gpus", "--shape", "x=1x256", "--json").stdout)
    print(f"{count} GPUs: {report['runs_per_second']:.0f} runs/s, {report['scaling']:.2f}x one GPU")
