"""action.yml, whose steps are run here as GitHub's runner runs them.

Two things are stood in for: pip, which records its arguments, and actions/cache, which is a folder.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.compiling.support import times
from tests.support import builds, host, run

TOP = Path(__file__).parent.parent
ACTION = yaml.safe_load((TOP / "action.yml").read_text())
STEPS = ACTION["runs"]["steps"]
PYTHON = f"""#!/bin/bash
case "$1 $2" in
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip") {sys.executable} -Sc 'import json, sys; print(json.dumps(sys.argv[1:]))' \\
    "$0" "${{@:3}}" >> "$PIP_CALLS" ;;
  *) exec {sys.executable} "$@" ;;
esac
"""


class Runner:
    def __init__(self, folder):
        self.workspace, self.temp, self.saved = (folder / n for n in ("work", "temp", "saved"))
        self.python, self.pip_log = folder / "bin/python", folder / "pip"
        for each in (self.workspace, self.saved, self.python.parent):
            each.mkdir()
        self.python.write_text(PYTHON)
        self.python.chmod(0o755)
        self.python.with_name("python3").symlink_to(self.python)
        self.jobs = 0

    def job(self, last_step=None, **inputs):
        """The name of the step that failed, if any, and the log."""
        shutil.rmtree(self.temp, ignore_errors=True)
        self.temp.mkdir()
        self.jobs += 1
        self.context = {"github.job": "test", "strategy.job-index": "0", "runner.temp": self.temp}
        self.context |= {"github.run_id": self.jobs, "github.run_attempt": 1}
        for name, declared in ACTION["inputs"].items():
            self.context[f"inputs.{name}"] = inputs.pop(name, self.expand(declared["default"]))
        assert not inputs
        self.env = {**os.environ, "PATH": f"{self.python.parent}:{os.environ['PATH']}"}
        self.env |= {"RUNNER_TEMP": self.temp, "GITHUB_ACTION_PATH": TOP, "PIP_CALLS": self.pip_log}
        log, cache = "", None
        for step in filter(self.applies, STEPS):
            if "uses" in step:
                cache = self.restore(step["with"])
                continue
            result = self.script(step)
            log += result.stdout + result.stderr
            if result.returncode:
                return step["name"], log
            if step["name"] == last_step:
                break
        if cache:
            shutil.copytree(*cache)
        return None, log

    def expand(self, text):
        return re.sub(r"\$\{\{ (\S+) \}\}", lambda match: str(self.context[match[1]]), text)

    def applies(self, step):
        if "if" not in step:
            return True
        name, operator, value = re.fullmatch(r"(\S+) ([=!])= '(.*)'", step["if"]).groups()
        return (self.context[name] == value) == (operator == "=")

    def restore(self, given):
        path, key, prefix = (self.expand(given[name]) for name in ("path", "key", "restore-keys"))
        assert "," not in key
        for newest in sorted(self.saved.glob(f"{prefix}*"))[-1:]:
            shutil.copytree(newest, path)
        return path, self.saved / key

    def script(self, step):
        files = {f"GITHUB_{name}": self.temp / name for name in ("ENV", "OUTPUT", "PATH")}
        for file in files.values():
            file.write_text("")
        own = {name: self.expand(value) for name, value in step.get("env", {}).items()}
        shell = (step["shell"], "--noprofile", "--norc", "-eo", "pipefail", "-c")
        result = run(*shell, step["run"], cwd=self.workspace, env={**self.env, **own, **files})
        variables, outputs, folders = (file.read_text().splitlines() for file in files.values())
        self.env |= dict(line.split("=", 1) for line in variables)
        self.env["PATH"] = ":".join([*folders, self.env["PATH"]])
        for name, value in (line.split("=", 1) for line in outputs):
            self.context[f"steps.{step['id']}.outputs.{name}"] = value
        return result

    def pip_calls(self):
        calls = list(map(json.loads, self.pip_log.read_text().splitlines()))
        self.pip_log.unlink()
        return calls


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def test_no_expression_is_pasted_into_a_script():
    assert [step["name"] for step in STEPS if "${{" in step.get("run", "")] == []


def test_it_installs_what_it_is_told_to_and_where(runner):
    def install(**inputs):
        return runner.job("Install ortrocm", **inputs)

    python, base = f"{runner.temp}/ortrocm-venv/bin/python", ["install", str(TOP), "numpy", "onnx"]
    assert install() == (None, "")
    assert runner.pip_calls() == [[python, *base], [python, "install", "onnxruntime-migraphx"]]
    assert runner.expand(ACTION["outputs"]["python"]["value"]) == python
    assert shutil.which("python", path=runner.env["PATH"]) == python

    (runner.workspace / "a file").touch()
    install(onnxruntime="-f folder\n  name>=1 * $(echo;) `x`", **{"cache-key": "a,b\nkey=c"})
    assert runner.pip_calls()[1][2:] == ["-f", "folder", "name>=1", "*", "$(echo;)", "`x`"]
    assert re.fullmatch(r"ortrocm-\w{16}-", runner.context["steps.install.outputs.key"])

    install(python="", onnxruntime="")
    assert runner.pip_calls() == [[str(runner.python), *base]]
    assert install(cache="yes") == (
        "Install ortrocm",
        '::error::The input "cache" must be true or false.\n',
    )


@builds("migraphx")
@host("radeon")
def test_the_second_job_verifies_its_models_without_compiling_them(runner, driver):
    names = ["-first $(one).onnx", "more models/deep/a.onnx", "[b].onnx"]
    (runner.workspace / "more models/deep").mkdir(parents=True)
    for factor, name in enumerate(names, 2):
        (runner.workspace / name).write_bytes(times(factor))
    np.savez(runner.workspace / "[b].npz", x=np.arange(24, dtype=np.float32).reshape(3, 8))
    models = f"{names[0]}\r\n\n  more models/**/*.onnx\n{names[2]}\n"

    failed, log = runner.job(models=models)
    assert (failed, log.count("verdict: same"), "OK: " in log) == (None, 3, True), log
    assert "x=3x8 ([b].npz)" in log
    first = driver.compiles
    assert runner.job(models=models)[0] is None
    assert (driver.compiles - first, driver.loads) == (first - 3, 3)  # the doctor's own remain


@builds("migraphx")
@host("radeon")
def test_a_wrong_or_missing_model_fails_the_job_once_all_are_tried(runner, driver):
    (runner.workspace / "wrong.onnx").write_bytes(times(2, "Add", batch=8))
    (runner.workspace / "right.onnx").write_bytes(times(2))
    driver.faulty_operator, driver.wrong_answers = b"Add", 50
    failed, log = runner.job(models="wrong.onnx\nabsent/*.onnx\nright.onnx", cache="false")
    assert (failed, "ORTROCM_CACHE_LIMIT" in runner.env) == ("Verify the models", False)
    for text in ("node:    Add", "no model in 'absent/*.onnx'", "verdict: same", "2 model(s) did"):
        assert text in log
    stop, resume = re.findall(r"^::(.*)", log, re.MULTILINE)
    assert stop == f"stop-commands::{resume.removesuffix('::')}"


@builds("migraphx")
@host("no_gpu")
def test_a_runner_whose_gpu_cannot_be_reached_fails_at_the_doctor(runner):
    failed, log = runner.job(models="model.onnx")
    assert (failed, "Not OK" in log) == ("Run the doctor", True)
