"""python -m tests.differential.second_process BYTES

Takes that much of the first GPU through HIP, as another program would. It fails if it is refused.
"""

import sys

from tests.simulator import clients

if __name__ == "__main__":
    clients.call("hipFree", clients.create("hipMalloc", int(sys.argv[1])))
