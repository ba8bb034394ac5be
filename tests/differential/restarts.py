"""Runs a search's programs in several processes, one after another, on one compile cache.

Each start takes the same steps, and every other one has other weights under the same names, sizes
and times. A program that the cache mistook for another would then answer unlike stock.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.differential.search import EDITION, Search


def main(search, journal_path):
    with tempfile.TemporaryDirectory() as folder:
        for start in range(Search.from_json(search).starts):
            for file in Path(folder).iterdir():
                file.unlink()
            command = [sys.executable, "-X", "faulthandler", "-m", "tests.differential.worker"]
            environment = {**os.environ, EDITION: str(start % 2)}
            if status := subprocess.call([*command, search, journal_path, folder], env=environment):
                sys.exit(f"Start {start + 1} ended with status {status}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
