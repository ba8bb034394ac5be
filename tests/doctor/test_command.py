"""The doctor as a process: its children, its terminal and its disk."""

import os
import select
import signal
import subprocess
import sys

import pytest

from ortrocm.doctor import child, progress, shell
from tests.compiling.support import wait_for
from tests.models import chain
from tests.support import builds, cli, host, run

NAME = "-\x1b[31m:smile: caf\N{LATIN SMALL LETTER E WITH ACUTE} 100%s'$(x)\nerror: y.onnx"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_it(tmp_path, ending):
    os.mkfifo(tmp_path / "alive")
    code = f"import time; f = open({str(tmp_path / 'alive')!r}, 'w'); time.sleep(100)"
    (tmp_path / "onnxruntime.py").write_text(code)
    command = [sys.executable, "-m", "ortrocm", "doctor"]
    with subprocess.Popen(command, cwd=tmp_path) as doctor, (tmp_path / "alive").open() as alive:
        doctor.send_signal(ending)
        assert select.select([alive], [], [], 60)[0]  # its end closes as the child ends


@builds("rocm")
@host("radeon")
def test_with_no_folder_that_can_be_written():
    unwritable = ("sh", "-c", 'ulimit -f 0; exec "$@"', "sh", sys.executable)
    assert (
        "No usable temporary" in run(*unwritable, "-c", "import tempfile as t; t.mkstemp()").stderr
    )
    result = run(*unwritable, "-m", "ortrocm", "doctor")
    assert (result.stdout[:4], result.stderr) == ("OK: ", "")


@builds("rocm")
@host("radeon")
def test_a_models_name_stays_text_on_an_ascii_terminal(tmp_path):
    (tmp_path / NAME).write_text("not a model")
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = cli("doctor", f"--model={NAME}", cwd=tmp_path, env=environment)
    assert (result.returncode, result.stderr) == (1, "")
    assert "\\x1b[31m:smile: caf\\xe9" in result.stdout
    assert "\x1b" not in result.stdout
    assert sum(line.startswith("error: ") for line in result.stdout.splitlines()) == 1
    word = result.stdout.partition("ortrocm doctor --model ")[2].partition("\n")[0]
    assert run("sh", "-c", f"cat {word}", cwd=tmp_path).stdout == "not a model"


@pytest.mark.parametrize("text", [NAME, "a b", "it's", "$HOME", "\\n", "\udcff", ""])
def test_a_quoted_word_comes_back_from_the_shell(text):
    said = subprocess.check_output(["sh", "-c", f"printf '<%s>' {shell.quote(text)}"])
    assert said == os.fsencode(f"<{text}>")


def test_the_line_that_matters_is_quoted_and_the_verbose_log_is_not():
    stamp = "2026-01-01 00:00:00.1"
    output = (
        f"{stamp} [V:onnxruntime:, a.cc:1 F] on failure it logs\n error_option: 0\n"
        "MIGraphX Error: parse_resize: mode cubic is not supported\n"
        + f"\x1b[0;93m{stamp} [W:onnxruntime:, a.cc:2 G] Model Compile: Begin\x1b[m\n" * 20
        + f"\x1b[1;31m{stamp} [E:onnxruntime:, a.cc:3 H] Failed to call function\x1b[m\n"
    )
    assert child.Result(output, {"error": "Fail: Failed to call function"}).problem == (
        "failed. Fail: Failed to call function\n"
        "  it wrote: MIGraphX Error: parse_resize: mode cubic is not supported"
    )


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    with progress.shown() as show:
        show("compiling")
        wait_for(lambda: " s: compiling\n" in capsys.readouterr().err)


@builds("migraphx")
@host("radeon")
def test_a_doctor_that_is_terminated_leaves_no_program_behind(tmp_path):
    (tmp_path / "model.onnx").write_bytes(chain())
    (gate := tmp_path / "gate").touch()
    # The model's compile never ends, so the doctor is still at work however late the signal is.
    code = f"""if True:
        import os, runpy
        from ortrocm.doctor import model
        check = model.check
        def held(*arguments):
            os.environ["SIMULATED_COMPILE_WAITS_FOR"] = {str(gate)!r}
            return check(*arguments)
        model.check = held
        runpy.run_module("ortrocm", run_name="__main__")
    """
    command = [sys.executable, "-c", code, "doctor", "--model", tmp_path / "model.onnx"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as doctor:
        wait_for(lambda: list(tmp_path.glob("ortrocm-doctor-*/*")))
        doctor.terminate()
    assert (doctor.returncode, list(tmp_path.glob("ortrocm-doctor-*"))) == (143, [])
