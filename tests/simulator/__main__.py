"""python -m tests.simulator [--real-hip [--kfd VERSION]] HOST COMMAND..."""

import argparse
import subprocess
import sys

from .hosts import HOSTS
from .launch import NEWEST_KFD, simulated
from .requirements import unavailable

parser = argparse.ArgumentParser(description="Run a command on a simulated host.")
parser.add_argument(
    "--real-hip", action="store_true", help="use AMD's HIP, on a simulated kernel driver"
)
parser.add_argument(
    "--kfd",
    metavar="VERSION",
    help=f"that driver's interface: {NEWEST_KFD} by default; before 1.9, hipMemGetInfo fails",
)
parser.add_argument("host", choices=HOSTS)
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if reason := unavailable():
    print(f"Skipped: {reason}", file=sys.stderr)
    sys.exit(77)
try:
    with simulated(**vars(arguments)) as process:
        sys.exit(subprocess.run(**process, check=False).returncode)
except ValueError as error:
    parser.error(str(error))
