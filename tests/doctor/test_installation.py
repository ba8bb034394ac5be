"""The doctor on broken installations. pip really carries out its fixes, with small wheels."""

import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
import textwrap
import venv
import zipfile
from pathlib import Path

import pytest

import ortrocm
from ortrocm.doctor import diagnose, trial
from tests.doctor.consult import commands, doctor, follow, library, only, rocm
from tests.support import builds, host, run

PROVIDER = "onnxruntime/capi/libonnxruntime_providers_rocm.so"
REAL_PACKAGES = sysconfig.get_path("purelib")
# What ONNX Runtime 1.17.3 does under NumPy 2.4: it prints the reason, and raises with no text.
BUILT_FOR_NUMPY_1 = """
import importlib.metadata, sys

class Finder:
    def find_spec(self, name, *_):
        if name == "onnxruntime.capi" and importlib.metadata.version("numpy") >= "2":
            print("A module that was compiled using NumPy 1.x cannot be run in", file=sys.stderr)
            print("AttributeError: _ARRAY_API not found", file=sys.stderr)
            raise ImportError

sys.meta_path.insert(0, Finder())
"""


class Environment:
    """A virtual environment with ortrocm and pip alone, and a folder that serves as its index."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, str(folder / "bin/python")
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        for module in (ortrocm, ortrocm._native):  # an editable install keeps them apart
            shutil.copytree(Path(module.__file__).parent, self.site / "ortrocm", dirs_exist_ok=True)
        packages = (Path(importlib.util.find_spec(n).origin).parent for n in ("elftools", "pip"))
        for path in (*packages, *Path(REAL_PACKAGES).glob("ortrocm-*.dist-info")):
            (self.site / path.name).symlink_to(path)
        self.variables = {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(folder),
            "ROCM_PATH": rocm(folder / "rocm", "7.2.4"),
        }

    def publish(self, name, version, files):
        info = f"{name}-{version}.dist-info"
        contents = {
            **files,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        with zipfile.ZipFile(self.folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
            for path, text in contents.items():
                archive.writestr(path, text)
            archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in contents))

    def pip(self, arguments):
        follow(f"{self.python} -m pip {arguments}", self.python, **self.variables)

    def doctor(self):
        command = (self.python, "-m", "ortrocm", "doctor")
        result = run(*command, cwd=self.folder, env={**os.environ, **self.variables})
        assert result.stderr == ""
        assert result.stdout.count("error: ") == result.returncode
        return result.stdout

    def is_cured_by(self, report):
        fix = textwrap.dedent(report.partition("Fix:\n")[2].partition("\n\n")[0])
        follow(fix, self.python, **self.variables)
        return self.doctor().startswith("OK: ")


@builds("rocm")
@host("radeon")
def test_distributions_that_overwrite_one_another(tmp_path):
    environment = Environment(tmp_path)
    assert "ONNX Runtime is not installed" in environment.doctor()

    environment.publish("onnxruntime_rocm", "1.0", {"onnxruntime/__init__.py": "", PROVIDER: ""})
    environment.publish("onnxruntime", "1.0", {"onnxruntime/__init__.py": ""})
    environment.pip("install onnxruntime-rocm onnxruntime")
    report = environment.doctor()
    assert "onnxruntime 1.0 and onnxruntime-rocm 1.0 each own" in report
    assert "uninstall -y onnxruntime onnxruntime-rocm\n" in report

    (tmp_path / "onnxruntime.py").touch()
    assert "hides onnxruntime 1.0" in environment.doctor()
    (tmp_path / "onnxruntime.py").unlink()

    environment.pip("uninstall -y onnxruntime")
    report = environment.doctor()
    assert "onnxruntime-rocm 1.0 owns" in report
    assert "1 of its 2 files are gone" in report
    environment.publish("onnxruntime_rocm", "2.0", {"real.pth": REAL_PACKAGES})
    assert environment.is_cured_by(report)


@builds("rocm")
@host("radeon")
def test_an_onnx_runtime_that_was_built_for_numpy_1(tmp_path):
    environment = Environment(tmp_path)
    (environment.site / "old_build.py").write_text(BUILT_FOR_NUMPY_1)
    (environment.site / "real.pth").write_text(f"{REAL_PACKAGES}\nimport old_build\n")
    for version in ("1.26.4", "2.4.0"):
        environment.publish("numpy", version, {})
    environment.pip("install --ignore-installed numpy==2.4.0")
    report = environment.doctor()
    assert "it wrote: AttributeError: _ARRAY_API not found" in report
    assert "uninstall" not in report
    assert "pip install 'numpy<2'" in report
    assert environment.is_cured_by(report)


@builds("cpu")
@host("radeon")
def test_the_cpu_wheel(tmp_path):
    cause, fix = only(doctor(ROCM_PATH=rocm(tmp_path, "7.2.4")), "installation")
    version = importlib.metadata.version("onnxruntime")
    assert cause == f"onnxruntime {version} has no provider for AMD GPUs."
    assert [line.split()[-1] for line in commands(fix)] == ["onnxruntime", "onnxruntime-migraphx"]


@builds("cpu")
@host("radeon")
def test_a_provider_that_is_left_from_another_wheel(tmp_path):
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    shutil.copytree(package, tmp_path / "onnxruntime", copy_function=os.symlink)
    library(tmp_path / PROVIDER)
    cause, fix = only(doctor(PYTHONPATH=str(tmp_path)), "installation")
    assert "is left from another ONNX Runtime" in cause
    assert "onnxruntime-migraphx" in fix


@builds("migraphx")
@host("radeon")
def test_an_onnx_runtime_that_raises_crashes_or_hangs(tmp_path, monkeypatch):
    package = tmp_path / "onnxruntime"
    (package / "capi").mkdir(parents=True)
    (tmp_path / PROVIDER).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    stack = f"{tmp_path / PROVIDER}: cannot enable executable stack as shared object requires"
    for code, said, fix in (
        ("print('last words'); raise ImportError", "it wrote: last words", "-X faulthandler"),
        ("import os; os.write(2, b'bye'); os.abort()", "(Aborted).\n  it wrote: bye", "import"),
        (f"raise ImportError({stack!r})", "glibc refuses", f"execstack {tmp_path / PROVIDER}"),
        ("import time; time.sleep(100)", "gave no answer in 3 s", "import"),
    ):
        (package / "__init__.py").write_text(code)
        monkeypatch.setattr(trial, "SESSION_SECONDS", 3 if "sleep" in code else 120)
        (finding,) = diagnose().findings
        assert said in finding.cause
        assert fix in finding.fix
        assert ("does not know why" in finding.cause) == ("executable" not in code)
        assert "pip" not in finding.fix
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
