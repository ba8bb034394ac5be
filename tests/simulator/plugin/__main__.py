"""python -m tests.simulator.plugin COMMAND...

Runs a command with the stand-in plugin installed.
"""

import os
import sys

from .build import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **environment()})
