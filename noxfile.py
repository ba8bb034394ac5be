"""`nox` runs every check that needs no GPU; `nox -l` lists them."""

import functools
import os
import platform
import shutil
import subprocess
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

GROUPS = functools.partial(nox.project.dependency_groups, nox.project.load_toml("pyproject.toml"))
BUILD = Path("build").resolve()
ROCM_SMI_RELEASES = ("5.7.1", "7.0.2")

_wheels = {}


def install(session, extras, *packages, sanitizer=""):
    """Installs ortrocm from a wheel that is built once for all sessions."""
    if extras in ("rocm", "migraphx") and platform.machine() != "x86_64":
        session.skip(f"onnxruntime-{extras} has wheels for x86-64 only")
    if sanitizer not in _wheels:
        folder = BUILD / "wheels" / (sanitizer.partition(",")[0] or "plain")
        shutil.rmtree(folder, ignore_errors=True)
        settings = []
        if sanitizer:
            flags = f"-fsanitize={sanitizer} -fno-sanitize-recover=all -O1 -g1"
            settings = [f"cmake.define.CMAKE_CXX_FLAGS={flags}", "cmake.build-type=Debug"]
        options = [f"--config-settings={setting}" for setting in settings]
        session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, *options, ".")
        _wheels[sanitizer] = next(folder.glob("*.whl"))
    session.install("--force-reinstall", "--no-deps", _wheels[sanitizer])
    session.install(f"{_wheels[sanitizer]}[{extras}]", *packages)


def pytest(session, *arguments, **env):
    session.run("python", "-m", "pytest", "-n", "auto", *arguments, *session.posargs, env=env)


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
    install(session, "cpu", *GROUPS("types"))
    session.run("mypy")


@nox.session
def cpu(session):
    """The tests that need no AMD provider, on the onnxruntime wheel."""
    install(session, "cpu,amdsmi", *GROUPS("test"))
    pytest(session)


@nox.session
def rocm(session):
    """The tests of sessions, on the real ROCm provider."""
    install(session, "rocm", *GROUPS("test"))
    pytest(session, "-m", "builds")


@nox.session
def migraphx(session):
    """The tests of sessions, on the real MIGraphX provider."""
    install(session, "migraphx", *GROUPS("test"))
    pytest(session, "-m", "builds")


@nox.session
def sanitizers(session):
    """The C++ under ASan and UBSan, then under TSan."""
    for sanitizer, runtime in (("address,undefined", "libasan.so"), ("thread", "libtsan.so")):
        install(session, "rocm", *GROUPS("test"), sanitizer=sanitizer)
        # Python links no C++ runtime, and a sanitizer must find one when it starts.
        preload = [
            subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
            for name in (runtime, "libstdc++.so")
        ]
        pytest(session, "-m", "sanitized", SIMULATOR_PRELOAD=":".join(preload))


@nox.session
def package(session):
    """Installs from an sdist and from a git URL, and runs from outside the checkout."""
    session.install("build")
    folder = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "build", "--sdist", "--outdir", folder, silent=True)
    sources = [next(folder.glob("*.tar.gz")).as_uri(), f"git+{Path.cwd().as_uri()}"]
    session.chdir(folder)
    for source in sources:
        session.run("python", "-m", "pip", "uninstall", "-qy", "ortrocm")
        session.install("--no-cache-dir", f"ortrocm[cpu] @ {source}")
        session.run("ortrocm", "devices")
        session.run("ortrocm", "bench")


@nox.session
def demo(session):
    """Shows `ortrocm devices` and `ortrocm bench` on a simulated host."""
    install(session, "rocm")
    session.log("These GPUs are simulated, so the timings say nothing about AMD hardware.")
    simulate(session, "four_shuffled", "env", "HIP_VISIBLE_DEVICES=2,0,3", "ortrocm", "devices")
    simulate(session, "four_shuffled", "ortrocm", "bench", "--memory-limit", "25%")


@nox.session(default=False)
def benchmarks(session):
    """Measures the figures in docs/performance.md. Name some to run only those."""
    install(session, "rocm", *GROUPS("benchmarks"))
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False, venv_backend="none")
def parts(session):
    """Installs two more releases of rocm_smi from conda-forge, with micromamba."""
    for release in ROCM_SMI_RELEASES:
        prefix = Path(os.environ.get("ROCM_PARTS") or BUILD / "parts") / f"rocm-smi-{release}"
        if not prefix.exists():
            command = ("micromamba", "create", "-qy", "-c", "conda-forge", "-p", prefix)
            session.run(*command, f"rocm-smi={release}")
