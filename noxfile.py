"""`nox` runs every check that needs no GPU; `nox -l` lists them."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.reuse_venv = "yes"

GROUPS = functools.partial(nox.project.dependency_groups, nox.project.load_toml("pyproject.toml"))
BUILD = Path("build").resolve()
PARTS = Path(os.environ.get("ROCM_PARTS") or BUILD / "parts")
SANITIZERS = {
    # Python frees little at exit, so the tests count leaks themselves.
    "address,undefined": ("libasan.so", "ASAN_OPTIONS=detect_leaks=0"),
    # ONNX Runtime is not instrumented, so TSan cannot see how its threads synchronise.
    "thread": ("libtsan.so", "TSAN_OPTIONS=ignore_noninstrumented_modules=1:halt_on_error=1"),
}

_wheel = None


def install(session, extras, *packages):
    """Installs ortrocm from a wheel that is built once, from the sdist, for all sessions."""
    global _wheel
    if extras.startswith(("rocm", "migraphx")) and platform.machine() != "x86_64":
        session.skip("ONNX Runtime's AMD builds have wheels for x86-64 only")
    if not _wheel:
        shutil.rmtree(BUILD / "dist", ignore_errors=True)
        session.install("build")
        session.run("python", "-m", "build", "--outdir", BUILD / "dist", silent=True)
        _wheel = next((BUILD / "dist").glob("*.whl"))
    session.install("--force-reinstall", "--no-deps", _wheel)
    # Compiling all of Ray or PyTorch takes far longer than compiling what the tests import.
    session.install("--no-compile", f"{_wheel}[{extras}]", *packages)


def install_libraries(session):
    session.install("--no-compile", *GROUPS("libraries"), "huggingface_hub")
    session.install("--no-deps", *GROUPS("libraries-alone"))


def pytest(session, *arguments):
    cached = {"PYTHONDONTWRITEBYTECODE": None}
    session.run("python", "-m", "pytest", "-n", "auto", *arguments, *session.posargs, env=cached)


def simulate(session, host, *command):
    # 77: this machine cannot simulate a host, and the simulator has said why.
    session.run("python", "-m", "tests.simulator", host, *command, success_codes=[0, 77])


@nox.session
def lint(session):
    """ruff, clang-format and import-linter."""
    session.install(*GROUPS("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    folders = (Path("csrc"), Path("tests"))
    sources = [path for top in folders for kind in ("*.cpp", "*.h") for path in top.rglob(kind)]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)
    session.run("lint-imports", "--no-logo", env={"PYTHONPATH": "src"})


@nox.session
def types(session):
    """mypy, strict, on the source."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    session.install("--no-compile", *project["dependencies"], *GROUPS("types"))
    session.run("mypy")


@nox.session
def cpu(session):
    """The tests that need no AMD provider, on the onnxruntime wheel."""
    install(session, "cpu,amdsmi", *GROUPS("test"))
    install_libraries(session)
    pytest(session)


@nox.session
def rocm(session):
    """The tests of sessions, on the real ROCm provider."""
    install(session, "rocm,amdsmi,ray", *GROUPS("test"))
    install_libraries(session)
    pytest(session, "-m", "builds")


@nox.session
def migraphx(session):
    """The tests of sessions, on the real MIGraphX provider."""
    install(session, "migraphx", *GROUPS("test"))
    pytest(session, "-m", "builds and not torchserve")


@nox.session
def sanitizers(session):
    """The C++ under ASan and UBSan, then under TSan."""
    install(session, "rocm,amdsmi", *GROUPS("test"))
    # A sanitizer's dlopen forgets the caller's RUNPATH, by which ONNX Runtime finds its providers.
    providers = next(Path(session.virtualenv.location).glob("lib/*/*/onnxruntime/capi"))
    with_providers = ["sh", "-c", 'LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$0 exec "$@"', str(providers)]
    for sanitizer, (runtime, options) in SANITIZERS.items():
        target = BUILD / "sanitized" / runtime
        flags = f"-fsanitize={sanitizer} -fno-sanitize-recover=all -g1"
        settings = (f"cmake.define.CMAKE_CXX_FLAGS={flags}", "cmake.build-type=Debug")
        settings = [f"--config-settings={setting}" for setting in settings]
        session.install("--no-deps", "--upgrade", "--target", target, *settings, ".")
        # Python links no C++ runtime, and a sanitizer must find one when it starts.
        preload = ":".join(
            subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
            for name in (runtime, "libstdc++.so")
        )
        # GCC's sanitizers crash on kernels that randomise many address bits.
        prefix = [*with_providers, "setarch", "-R", "env", options]
        prefix += [f"LD_PRELOAD={preload}", f"PYTHONPATH={target}"]
        pytest(session, "-m", "sanitized", f"--prefix={shlex.join(prefix)}")


@nox.session
def package(session):
    """Installs from a git URL, with no ONNX Runtime, and runs from outside the checkout."""
    session.install("--force-reinstall", f"git+{Path.cwd().as_uri()}")
    session.chdir(session.create_tmp())
    session.run("ortrocm", "devices")


@nox.session
def demo(session):
    """Shows `ortrocm devices` and `ortrocm bench` on a simulated host."""
    install(session, "rocm,amdsmi")
    session.log("These GPUs are simulated, so the timings say nothing about AMD hardware.")
    simulate(session, "four_shuffled", "env", "HIP_VISIBLE_DEVICES=2,0,3", "ortrocm", "devices")
    simulate(session, "four_shuffled", "ortrocm", "bench", "--memory-limit", "25%")


@nox.session(venv_backend="none")
def workflows(session):
    """actionlint on the GitHub workflows."""
    search_path = f"{PARTS}/actionlint/bin:{os.environ['PATH']}"
    if not (actionlint := shutil.which("actionlint", path=search_path)):
        session.skip("needs actionlint, which `nox -s parts` installs")
    session.run(actionlint)


@nox.session(default=False)
def torchserve(session):
    """examples/torchserve in a real TorchServe. It needs Java 17, and installs PyTorch."""
    install(session, "migraphx", *GROUPS("test", "torchserve"))
    pytest(session, "-m", "torchserve")


@nox.session(default=False, reuse_venv=False)
def hardware(session):
    """The suite for a real GPU. Arguments tell pip which ONNX Runtime to install."""
    session.install(".", "numpy", "onnx", *GROUPS("test"))
    session.install(*session.posargs or ["onnxruntime-migraphx"])
    report = f"--report={BUILD / 'hardware-report.md'}"
    session.run("python", "-m", "pytest", "tests/real_gpu", "-v", "--rocm-required", report)


@nox.session(default=False)
def benchmarks(session):
    """Measures the figures in docs/performance.md. Name some to run only those."""
    install(session, "rocm", *GROUPS("benchmarks"))
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False, venv_backend="none")
def parts(session):
    """Installs two more releases of rocm_smi, and actionlint, from conda-forge with micromamba."""
    for package in ("rocm-smi=5.7.1", "rocm-smi=7.0.2", "actionlint"):
        if not (prefix := PARTS / package.replace("=", "-")).exists():
            session.run("micromamba", "create", "-qy", "-c", "conda-forge", "-p", prefix, package)
