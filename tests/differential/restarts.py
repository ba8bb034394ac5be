"""Runs a search's programs in several processes, one after another, on one compile cache.

Each start takes the same steps, and every other one has other weights under the same names, sizes
and times. A program that the cache mistook for another would then answer unlike stock.
"""

import os
import subprocess
import sys
import tempfile
import time

from tests.differential import hangs
from tests.differential.search import EDITION, Search


def main(search, journal_path):
    settings = Search.from_json(search)
    # The programs of a model that is given as bytes are stored only in a folder that is named.
    os.environ["ORTROCM_CACHE_DIR"] = os.path.join(os.environ["XDG_CACHE_HOME"], "ortrocm")
    with tempfile.TemporaryDirectory() as folder:
        for start in range(settings.starts):
            if time.monotonic() > settings.deadline:
                break
            command = [sys.executable, "-X", "faulthandler", "-m", "tests.differential.worker"]
            environment = {**os.environ, EDITION: str(start % 2)}
            worker = subprocess.Popen([*command, search, journal_path, folder], env=environment)
            status = hangs.wait(worker, lambda: os.path.getsize(journal_path), settings.patience)
            if status:
                sys.exit(f"Start {start + 1} ended with status {status}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
