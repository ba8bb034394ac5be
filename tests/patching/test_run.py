"""`ortrocm run` and `patch()`."""

import collections
import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from ortrocm.sizes import GIB, MIB
from tests.models import chain
from tests.sharing.workers import claim_files
from tests.support import AMD, CPU, CUDA, MIGRAPHX, amd_builds, builds, cli, host, python, run

PROGRAM = """
import functools, json, multiprocessing, subprocess, sys
import numpy, onnxruntime
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Inner

class Mine(onnxruntime.InferenceSession):
    def __init__(self, path):
        onnxruntime.InferenceSession.__init__(self, path, providers=["CUDAExecutionProvider"])

def describe(kind=InferenceSession, **arguments):
    session = kind("model.onnx", **arguments)
    assert isinstance(session, InferenceSession) and isinstance(session, Inner)
    session.run(None, {"x": numpy.ones((1, 8), numpy.float32)})
    return [session.get_providers()[0], session.plan.limit]

if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(print(json.dumps(describe())))
    found = [describe(kind) for kind in (onnxruntime.InferenceSession, Inner, Mine)]
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found.append(pool.apply(describe))
    found.append(json.loads(subprocess.check_output([sys.executable, __file__, "child"])))
    print(json.dumps([*found, describe(providers=["CPUExecutionProvider"])]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(chain())
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def launched(code, *options, **env):
    result = cli("run", *options, "--", sys.executable, "-c", code, env={**os.environ, **env})
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@amd_builds
@host("two_radeons")
def test_an_unchanged_program_and_its_children(folder, driver):
    driver.handle_workspace = 0
    options = ("--memory-limit", "64MiB", "--device", "1", "--require-gpu")
    result = cli("run", *options, "--", sys.executable, "program.py")
    assert json.loads(result.stdout) == [*[[AMD, 64 * MIB]] * 6, [CPU, None]], result.stderr
    assert [gpu.gemms for gpu in driver.gpus[:2]] == [0, 6]
    stock = "import onnxruntime; print(onnxruntime.InferenceSession.__module__)"
    assert python(stock).startswith("onnxruntime.")


@amd_builds
@host("radeon", env={"ORTROCM_MEMORY_LIMIT": "1GiB"})
def test_patch_after_the_imports_and_subclasses(folder, driver):
    late = PROGRAM.replace(
        "    found = [", "    import ortrocm; ortrocm.patch(); ortrocm.patch()\n    found = ["
    )
    (folder / "program.py").write_text(late)
    output = subprocess.check_output([sys.executable, "program.py"])
    assert json.loads(output) == [*[[AMD, GIB]] * 6, [CPU, None]]
    assert driver.gpu.gemms == 6


@builds("cpu")
def test_patch_says_which_sessions_it_came_too_late_for(folder):
    code = """if True:
        import onnxruntime, ortrocm, numpy, pytest
        class Early(onnxruntime.InferenceSession): pass
        session = Early("model.onnx")
        with pytest.warns(RuntimeWarning, match="stay ONNX Runtime's own.*Early"):
            ortrocm.patch()
        print(session.run(None, {"x": numpy.ones((1, 8), numpy.float32)})[0].sum())
    """
    assert python(code) == "8.0\n"


@builds("cpu")
def test_the_class_unpickles_before_onnx_runtime_is_imported():
    dump = "import onnxruntime, pickle; print(pickle.dumps(onnxruntime.InferenceSession))"
    load = f"import pickle; c = pickle.loads({launched(dump)}); import onnxruntime as o"
    assert launched(f"{load}; print(c is o.InferenceSession)") == "True"


@builds("rocm", "migraphx", "cpu")
@host("radeon")
def test_as_cuda_is_off_by_default_and_needs_an_amd_build(folder):
    code = f"""if True:
        from onnxruntime import InferenceSession, get_available_providers, get_device
        session = InferenceSession("model.onnx", providers=get_available_providers())
        print({CUDA!r} in get_available_providers(), get_device(), session.plan.provider)
    """
    plain = launched(code)
    assert plain.startswith("False")
    assert launched(code, "--as-cuda") == (plain if CPU in plain else f"True GPU {AMD}")


@builds("rocm", "cpu")
@host("no_gpu")
def test_without_a_gpu(folder):
    make = "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"
    command = ("--", sys.executable, "-c", make)
    result = cli("run", "--device", "auto", *command)
    assert (result.returncode, "CpuFallbackWarning" in result.stderr) == (0, True)
    for options in (["--require-gpu"], ["--require-gpu", "--device=auto"], ["--device=0"]):
        assert cli("run", *options, *command).returncode == 1


@host("four_shuffled")
@pytest.mark.parametrize(
    ("masks", "device", "address"),
    [
        ({}, "0000:83:00.0", "83"),
        ({}, "auto", "43"),
        ({"HIP_VISIBLE_DEVICES": "2,2,0"}, "1", "c3"),
        ({"ROCR_VISIBLE_DEVICES": "1,0"}, "auto", "03"),
        ({"ROCR_VISIBLE_DEVICES": "3,2,1", "CUDA_VISIBLE_DEVICES": "2,1"}, "1", "83"),
        ({"ORTROCM_DEVICE": "3"}, "GPU-a1b2ffff00001111", "03"),
    ],
    ids=range(6),
)
def test_the_chosen_gpu_becomes_device_0(masks, device, address):
    code = """if True:
        import ctypes, json, os
        hip, count, text = ctypes.CDLL("libamdhip64.so.7"), ctypes.c_int(), ctypes.c_buffer(13)
        hip.hipGetDeviceCount(ctypes.byref(count)), hip.hipDeviceGetPCIBusId(text, 13, 0)
        print(json.dumps([count.value, text.value.decode(), dict(os.environ)]))
    """
    count, seen, env = json.loads(launched(code, "--device", device, **masks))
    assert (count, seen) == (1, f"0000:{address}:00.0")
    assert env.get("ROCR_VISIBLE_DEVICES") == masks.get("ROCR_VISIBLE_DEVICES")
    assert env.get("CUDA_VISIBLE_DEVICES", env["HIP_VISIBLE_DEVICES"]) == env["HIP_VISIBLE_DEVICES"]
    assert "ORTROCM_DEVICE" not in env


@host("four_instincts")
def test_programs_launched_together_spread_before_they_make_a_session(driver):
    script = "echo $HIP_VISIBLE_DEVICES; read line"
    command = [sys.executable, "-m", "ortrocm", "run", "--device", "auto", "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    programs = [subprocess.Popen(command, **pipes) for _ in range(8)]
    placed = collections.Counter(int(program.stdout.readline()) for program in programs)
    for program in programs:
        program.communicate()
    assert (placed, driver.starts) == (dict.fromkeys(range(4), 2), 0)
    cli("devices")
    assert claim_files() == []


def test_arguments_signals_and_the_exit_status_pass_through():
    words = ["--", "--device", "a b", "", "-h"]
    result = cli("run", "--", "sh", "-c", 'printf "[%s]" "$@"; exit 7', "sh", *words)
    assert (result.returncode, result.stdout) == (7, "".join(f"[{word}]" for word in words))
    assert cli("run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "ortrocm", "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        program.terminate()
        assert program.wait() == 9


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); VALUE = 3")
    code = (
        "import sitecustomize, sys; print(sitecustomize.VALUE, 'ortrocm' in sys.modules, sys.path)"
    )
    unchanged = python(code, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert launched(code, PYTHONPATH=str(tmp_path)) == "mine\n" + unchanged.strip()


def test_a_python_that_lacks_ortrocm_says_so(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (tmp_path / "onnxruntime.py").touch()
    command = ("--", str(tmp_path / "bin/python"), "-c", "import onnxruntime")
    result = cli("run", *command, cwd=tmp_path)
    assert (result.returncode, "Install ortrocm for" in result.stderr) == (0, True)
    assert cli("run", "--require-gpu", *command, cwd=tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Give a command"),
        (["--memory-limit", "80", "--", "true"], 2, "--memory-limit='80'"),
        (["--device", "left", "--", "true"], 2, "does not name a GPU"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--", "/"], 126, "Permission denied"),
        (["--", sys.executable, "-uI", "app.py"], 2, "-I keeps ortrocm out"),
        (["--", "env", "A=1", sys.executable, "-X", "utf8", "-S"], 2, "-S keeps ortrocm out"),
        (["--", "./tool"], 2, "-E keeps ortrocm out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(arguments, status, message, tmp_path):
    (tmp_path / "tool").write_text(f"#!{sys.executable} -E\n")
    (tmp_path / "tool").chmod(0o755)
    result = cli("run", *arguments, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr


@builds("migraphx", "cpu")
@host("radeon")
def test_a_program_that_never_asks_for_the_gpu_is_told_so_once(folder):
    (folder / "program.py").write_text(f"""if True:
        import onnxruntime, subprocess, sys
        onnxruntime.InferenceSession("model.onnx", providers=[{CPU!r}])
        wanted = [p for p in [{CUDA!r}] if p in onnxruntime.get_available_providers()]
        onnxruntime.InferenceSession("model.onnx", providers=[*wanted, {CPU!r}])
        if not wanted and not sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "worker"], check=True)
    """)
    result = cli("run", "--require-gpu", "--", sys.executable, "program.py")
    [line] = result.stderr.splitlines()
    assert line.startswith("ortrocm: This process has not asked for a GPU provider")
    assert result.returncode == 0
    if AMD != MIGRAPHX:
        assert "has no AMD provider" in line
        return
    assert "add --as-cuda" in line
    assert "models that the program keeps off AMD's provider on purpose" in line
    options = ("--as-cuda", "--verbose", "--memory-limit=1GiB")
    said = cli("run", *options, "--", sys.executable, "program.py").stderr
    assert "has not asked" not in said
    assert f"ortrocm: 'model.onnx': {CPU}\n" in said
    assert f"ortrocm: 'model.onnx': {AMD} on GPU 0" in said
    assert "1 GiB" in said


@amd_builds
@host("radeon")
@pytest.mark.parametrize("provider", [CPU, AMD])
def test_a_session_leaves_the_programs_environment_alone(provider, folder):
    """setenv may move the environment while a thread of HIP's is reading it."""
    (folder / "program.py").write_text(f"""if True:
        import onnxruntime, os
        before = dict(os.environ)
        onnxruntime.InferenceSession("model.onnx", providers=[{provider!r}])
        print(sorted(os.environ.items() ^ before.items()))
    """)
    result = cli("run", "--", sys.executable, "program.py")
    assert result.stdout == "[]\n", result.stderr


def test_a_worker_that_ends_in_silence_leaves_the_line_to_its_parent(folder):
    (folder / "program.py").write_text(f"""if True:
        import multiprocessing, onnxruntime
        def work():
            onnxruntime.InferenceSession("model.onnx", providers=[{CPU!r}])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(work)
            work()
    """)
    said = cli("run", "--", sys.executable, "program.py").stderr
    assert said.count("has not asked for a GPU provider") == 1, said


@amd_builds
@host("radeon")
def test_with_no_provider_named_the_optimized_model_is_stocks(folder):
    (folder / "program.py").write_text("""if True:
        import onnxruntime, sys
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = sys.argv[1], 3
        print(onnxruntime.InferenceSession("model.onnx", options).get_providers()[0])
    """)
    stock = run(sys.executable, "program.py", "stock.onnx")
    ours = cli("run", "--", sys.executable, "program.py", "ours.onnx")
    assert (stock.stdout, ours.stdout) == (f"{CPU}\n", f"{AMD}\n"), ours.stderr
    assert (folder / "ours.onnx").read_bytes() == (folder / "stock.onnx").read_bytes()


@builds("migraphx")
@host("radeon")
def test_as_cuda_names_the_models_that_the_program_kept_off_amds_provider(folder):
    (folder / "kept.onnx").write_bytes((folder / "model.onnx").read_bytes())
    (folder / "program.py").write_text(f"""if True:
        import onnxruntime, sys
        listed = onnxruntime.get_available_providers()
        for name in sys.argv[1:]:
            allowed = [p for p in listed if name != "kept.onnx" or p != {MIGRAPHX!r}]
            onnxruntime.InferenceSession(name, providers=allowed)
    """)

    def remarks(*models):
        said = cli("run", "--as-cuda", "--", sys.executable, "program.py", *models).stderr
        return [line for line in said.splitlines() if "--as-cuda" in line]

    (line,) = remarks("kept.onnx", "model.onnx", "kept.onnx")
    assert line.startswith("ortrocm: --as-cuda has put 'kept.onnx' on the GPU")
    assert remarks("kept.onnx") == []  # such a program may know only CUDA
