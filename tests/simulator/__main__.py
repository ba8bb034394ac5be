"""python -m tests.simulator HOST COMMAND..."""

import argparse
import subprocess
import sys

from .hosts import HOSTS
from .launch import simulated, unavailable

parser = argparse.ArgumentParser(description="Run a command on a simulated host.")
parser.add_argument("host", choices=HOSTS)
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if reason := unavailable():
    print(f"Skipped: {reason}", file=sys.stderr)
    sys.exit(77)
with simulated(arguments.host, arguments.command) as process:
    sys.exit(subprocess.run(**process, check=False).returncode)
