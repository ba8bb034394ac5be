"""python -m tests.simulator [--real-hip | --rocm7] HOST COMMAND..."""

import argparse
import subprocess
import sys

from .hosts import HOSTS
from .launch import NEWEST_KFD, simulated
from .requirements import unavailable
from .rocm7.packages import UnavailableError
from .rocm7.stack import TARGETS

parser = argparse.ArgumentParser(description="Run a command on a simulated host.")
parser.add_argument(
    "--real-hip", action="store_true", help="use AMD's HIP, on a simulated kernel driver"
)
parser.add_argument(
    "--kfd",
    metavar="VERSION",
    help=f"that driver's interface: {NEWEST_KFD} by default; before 1.9, hipMemGetInfo fails",
)
parser.add_argument(
    "--rocm7",
    action="store_true",
    help="use AMD's MIGraphX and ROCm 7, on that driver",
)
parser.add_argument(
    "--targets",
    choices=TARGETS,
    help="what that MIGraphX compiles for: both by default; cpu is quick, but takes no GPU memory; "
    "gpu leaves outputs uncomputed",
)
parser.add_argument("host", choices=HOSTS)
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = vars(parser.parse_args())
targets = arguments.pop("targets")
if targets and not arguments["rocm7"]:
    parser.error("--targets needs --rocm7")
arguments["rocm7"] = (targets or "both") if arguments["rocm7"] else None
if targets == "gpu":
    print("With --targets gpu, nothing computes MIGraphX's outputs.", file=sys.stderr)
if reason := unavailable():
    print(f"Skipped: {reason}", file=sys.stderr)
    sys.exit(77)
try:
    with simulated(**arguments) as process:
        sys.exit(subprocess.run(**process, check=False).returncode)
except UnavailableError as error:
    print(f"Skipped: {error}", file=sys.stderr)
    sys.exit(77)
except ValueError as error:
    parser.error(str(error))
