"""Asks the doctor, and does what it says."""

import json
import os
import subprocess

from tests.support import cli, run


def doctor(*arguments, **env):
    """The JSON report of `ortrocm doctor`, with these variables added."""
    return _report(arguments, {**os.environ, **env})


def only(report, check, severity="error"):
    """The cause and the fix of the report's one finding."""
    assert [(f["check"], f["severity"]) for f in report["findings"]] == [(check, severity)], report
    assert report["ok"] == (severity != "error")
    return report["findings"][0]["cause"], report["findings"][0]["fix"]


def follow(fix, python=None, **env):
    """Runs a fix in a shell that has these variables added, and returns that shell's variables.

    `python` is that of a test's own environment, which pip may change.
    """
    # A wrong fix must fail the test, and not reinstall what the tests run on.
    allowed = ("export ", "unset ", "ln -s ", *([f"{python} -m pip "] if python else []))
    assert all(command.startswith(allowed) for command in commands(fix)), fix
    result = run("sh", "-ec", f"{{\n:\n{fix}\n}} >&2\nenv -0", env={**os.environ, **env})
    assert result.returncode == 0, result.stderr
    return dict(pair.split("=", 1) for pair in result.stdout.split("\0")[:-1])


def cures(fix, *arguments, **env):
    findings = _report(arguments, follow(fix, **env))["findings"]
    assert not findings, findings
    return True


def commands(fix):
    return [line for line in fix.splitlines() if not line.startswith("#")]


def rocm(folder, release, *names):
    """A ROCm as AMD's packages lay it out, with empty libraries."""
    (folder / ".info").mkdir(parents=True)
    (folder / ".info/version").write_text(f"{release}-83\n")
    (folder / "lib").mkdir()
    for name in names:
        (folder / "lib" / name).touch()
    return str(folder)


def library(path, *flags):
    """A shared library with nothing in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    empty = ["-shared", "-xc", "/dev/null", "-xnone", f"-Wl,--no-as-needed,-soname,{path.name}"]
    subprocess.run(["cc", *empty, "-o", path, *flags], check=True)
    return path


def distribution(site, name, version, *files):
    """What pip leaves of a wheel, with empty files."""
    info = f"{name}-{version}.dist-info"
    for file in (*files, f"{info}/RECORD"):
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        (site / file).touch()
    (site / info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (site / info / "RECORD").write_text("".join(f"{f},,\n" for f in (*files, f"{info}/RECORD")))


def _report(arguments, env):
    result = cli("doctor", "--json", *arguments, env=env)
    assert result.stderr == ""
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    assert all(finding["fix"] for finding in report["findings"])
    return report
