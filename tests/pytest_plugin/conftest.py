import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import run

HEAD = f"""
import json, os, sys, time, pathlib, pytest
sys.path.append({str(Path(__file__).parents[2])!r})
"""
MODELS = "import ortrocm\nfrom tests.models import chain, mebibytes\n"


@pytest.fixture
def suite(tmp_path):
    def outcomes(code, *options, imports="", **env):
        """Each test's worst outcome, and pytest's output."""
        (tmp_path / "test_user.py").write_text(HEAD + imports + textwrap.dedent(code))
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "GITHUB_STEP_SUMMARY": "", **env}
        command = (sys.executable, "-m", "pytest", "-vrs", "--strict-markers", *options)
        output = run(*command, cwd=tmp_path, env=env).stdout
        return dict(re.findall(r"::test_(\S+) ([A-Z]+)", output)), output

    return outcomes
