import json
import os

from tests.support import cli


def doctor(*arguments, **env):
    """The JSON report of `ortrocm doctor`, with these variables added."""
    result = cli("doctor", "--json", *arguments, env={**os.environ, **env})
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if report["ok"] else 1, "")
    assert all(finding["fix"] for finding in report["findings"])
    return report


def only(report, check, severity="error"):
    """The cause and the fix of the report's one finding."""
    assert [(f["check"], f["severity"]) for f in report["findings"]] == [(check, severity)]
    assert report["ok"] == (severity != "error")
    return report["findings"][0]["cause"], report["findings"][0]["fix"]
