"""`nox` runs the usual checks, which need no GPU; `nox -l` lists them all."""

import functools
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tests.simulator import parts
from tests.simulator.requirements import unavailable

nox.needs_version = ">=2025.2.9"
nox.options.reuse_venv = "yes"

GROUPS = functools.partial(nox.project.dependency_groups, nox.project.load_toml("pyproject.toml"))
BUILD = Path("build").resolve()
PROVIDERS = ("rocm", "migraphx")
# Runs the rest of a command with the stand-in plugin installed, unless AMD's is.
WITH_PLUGIN = ("python", "-m", "tests.simulator.plugin")
# PyPI's, from 1.23.2 on. 1.24.4 and 1.25.0 need glibc 2.38.
MIGRAPHX_WHEELS = ("1.23.2", "1.24.2", "1.24.4", "1.25.0", "1.27.0", "1.27.1")
BOTH_MIGRAPHXS = "tests/simulator_contract/test_both_migraphxs.py"
# On a release beyond src/ortrocm/ort/versions.py, sessions rightly do less than the tests expect.
TESTED = {"cpu": "onnxruntime<1.33", "migraphx": f"onnxruntime-migraphx<={MIGRAPHX_WHEELS[-1]}"}
SANITIZERS = {
    # Python frees little at exit, so the tests count leaks themselves.
    "address,undefined": ("libasan.so", "ASAN_OPTIONS=detect_leaks=0"),
    # ONNX Runtime is not instrumented, so TSan cannot see how its threads synchronise.
    "thread": ("libtsan.so", "TSAN_OPTIONS=ignore_noninstrumented_modules=1:halt_on_error=1"),
}

_wheel = None
_explained = False


def install(session, extras, *packages):
    """Installs ortrocm from a wheel that is built once, from the sdist, for all sessions."""
    global _wheel
    if not _wheel:
        shutil.rmtree(BUILD / "dist", ignore_errors=True)
        session.install("build")
        session.run("python", "-m", "build", "--outdir", BUILD / "dist", silent=True)
        _wheel = next((BUILD / "dist").glob("*.whl"))
    session.install("--force-reinstall", "--no-deps", _wheel)
    if not any(package.startswith("onnxruntime") for package in map(str, packages)):
        packages += tuple(TESTED[extra] for extra in extras.split(",") if extra in TESTED)
    # Compiling all of Ray or PyTorch takes far longer than compiling what the tests import.
    session.install("--no-compile", f"{_wheel}[{extras}]", *packages)


def install_libraries(session):
    session.install("--no-compile", *GROUPS("libraries"), "huggingface_hub")
    session.install("--no-deps", *GROUPS("libraries-alone"))


def part(session, name):
    """The folder of a part from conda-forge, fetched with the session's py-rattler."""
    session.run("python", "-m", "tests.simulator.parts", name)
    return parts.FOLDER / name


def install_plugin(session):
    """Installs the wheels among the session's arguments, if any. Returns the other arguments."""
    wheels = [argument for argument in session.posargs if argument.endswith(".whl")]
    install(session, "cpu", *GROUPS("test"))
    session.run("python", "-m", "pip", "uninstall", "-qy", "onnxruntime-ep-migraphx", silent=True)
    if wheels:  # MIGraphX and HIP stay the simulator's
        session.install("--no-deps", *wheels)
    return [argument for argument in session.posargs if argument not in wheels]


def pytest(session, *arguments, launcher=(), posargs=None):
    cached = {"PYTHONDONTWRITEBYTECODE": None}
    arguments += tuple(session.posargs if posargs is None else posargs)
    session.run(*launcher, "python", "-m", "pytest", "-n", "auto", *arguments, env=cached)


def can_simulate(session):
    """Whether this machine can simulate a host. If not, the first session to ask says why."""
    global _explained
    if not (reason := unavailable()):
        return True
    if "--no-skips" in session.posargs:
        session.error(reason)
    if not _explained:
        session.warn(reason)
        _explained = True
    return False


def require_simulator(session):
    if not can_simulate(session):
        session.skip("no simulator")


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
    pytest(session, *(() if can_simulate(session) else ("-m", "not host and not torchserve")))


@nox.session
def rocm(session):
    """The tests of sessions, on the real ROCm provider."""
    require_simulator(session)
    install(session, "rocm,amdsmi,ray", *GROUPS("test"))
    install_libraries(session)
    pytest(session, "-m", "builds")


@nox.session
def migraphx(session):
    """The tests of sessions, on the real MIGraphX provider."""
    require_simulator(session)
    install(session, "migraphx", *GROUPS("test"))
    pytest(session, "-m", "builds and not torchserve")


@nox.session
def plugin(session):
    """The tests of AMD's MIGraphX plugin, on a stand-in. `-- WHEEL` runs them on AMD's own."""
    require_simulator(session)
    posargs = install_plugin(session)
    pytest(session, "-m", "builds and not torchserve", launcher=WITH_PLUGIN, posargs=posargs)


@nox.session(default=False)
def oldest_migraphx(session):
    """The footprint on the oldest MIGraphX wheel, which uploads a second copy of the weights."""
    require_simulator(session)
    install(session, "migraphx", f"onnxruntime-migraphx=={MIGRAPHX_WHEELS[0]}", *GROUPS("test"))
    pytest(session, "tests/providers/plugin/test_footprint.py")


@nox.session(default=False)
def releases(session):
    """ONNX Runtime's private layouts, on each release in ort/versions.py or in the arguments."""
    install(session, "cpu", *GROUPS("test"))
    for release in session.posargs or [f"1.{minor}" for minor in range(17, 33)]:
        numpy = "numpy<2" if release in ("1.17", "1.18") else "numpy"
        session.install(f"onnxruntime=={release}.*", numpy)
        session.run("python", "-m", "pytest", "tests/ort/test_layouts.py")


@nox.session(default=False)
def sanitizers(session):
    """The C++ under ASan and UBSan, then under TSan."""
    require_simulator(session)
    install(session, "rocm,amdsmi", *GROUPS("test"))
    # A sanitizer's dlopen forgets the caller's RUNPATH, by which ONNX Runtime finds its providers.
    providers = next(Path(session.virtualenv.location).glob("lib/*/*/onnxruntime/capi"))
    with_providers = ["sh", "-c", 'LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$0 exec "$@"', str(providers)]
    # Python links no C++ runtime, and a sanitizer must find one when it starts. rocm_smi needs
    # one as new as its own.
    cxx_runtime = part(session, f"rocm-smi-{parts.SYSTEM_ROCM_SMI}") / "lib/libstdc++.so.6"
    for sanitizer, (runtime, options) in SANITIZERS.items():
        target = BUILD / "sanitized" / runtime
        flags = f"-fsanitize={sanitizer} -fno-sanitize-recover=all -g1"
        settings = (f"cmake.define.CMAKE_CXX_FLAGS={flags}", "cmake.build-type=Debug")
        settings = [f"--config-settings={setting}" for setting in settings]
        session.install("--no-deps", "--upgrade", "--target", target, *settings, ".")
        library = subprocess.check_output(["c++", f"-print-file-name={runtime}"], text=True).strip()
        # GCC's sanitizers crash on kernels that randomise many address bits.
        prefix = [*with_providers, "setarch", "-R", "env", options]
        prefix += [f"LD_PRELOAD={library}:{cxx_runtime}", f"PYTHONPATH={target}"]
        pytest(session, "-m", "sanitized", f"--prefix={shlex.join(prefix)}")


@nox.session
def package(session):
    """Installs from a git URL, with no ONNX Runtime, and runs from outside the checkout."""
    session.install("--force-reinstall", f"git+{Path.cwd().as_uri()}")
    session.chdir(session.create_tmp())
    session.run("ortrocm", "devices")
    (compiler,) = Path(session.virtualenv.location).glob("lib/*/*/ortrocm/ortrocm-compiler")
    session.run(compiler, external=True, success_codes=[2])  # It refuses to be started by hand.


@nox.session
@nox.parametrize("provider", PROVIDERS, ids=PROVIDERS)
def demo(session, provider):
    """`ortrocm devices` and `ortrocm bench` on AMD's real HIP, with simulated GPUs."""
    require_simulator(session)
    install(session, provider, *GROUPS("test"))
    sources = {"1.17": "hip"}
    if provider == "rocm":
        sources["1.8"] = "rocm_smi"  # this kernel is too old for hipMemGetInfo
    for kfd, source in sources.items():
        host = ("tests.simulator", "--real-hip", f"--kfd={kfd}", "two_radeons")
        session.run("python", "-m", *host, "python", "-m", "tests.demo", source)


@nox.session(default=False)
def rocm7(session):
    """Six checks on AMD's real MIGraphX and ROCm 7. `-- CHECK ARGUMENTS` runs one of them."""
    require_simulator(session)
    checks = {
        "embeddings": ("tests.rocm7.embeddings",),
        "padding": ("tests.rocm7.padding",),
        "stream": ("tests.rocm7.stream",),
        "node_tests": ("tests.rocm7.node_tests",),
        "memory": ("tests.rocm7.memory",),
        "contract": ("pytest", "-n", "auto", "--rocm7", BOTH_MIGRAPHXS),
    }
    named = session.posargs
    if named and named[0] not in checks:
        session.error(f"The checks are {', '.join(checks)}; there is no {named[0]!r}.")
    install(session, "migraphx", *GROUPS("rocm7"))
    session.run("python", "-m", "tests.simulator", "--rocm7", "gfx1100", "true")  # It fetches.
    for name in named[:1] or checks:
        session.run("python", "-m", *checks[name], *named[1:])


@nox.session
def workflows(session):
    """actionlint on the GitHub workflows."""
    session.install(*GROUPS("simulator"))
    session.run(part(session, "actionlint") / "bin/actionlint", external=True)


@nox.session(default=False)
@nox.parametrize("provider", (*PROVIDERS, "plugin"), ids=(*PROVIDERS, "plugin"))
def soak(session, provider):
    """The differential test on new seeds, for as long as asked: `-- --minutes 30`."""
    require_simulator(session)
    command = ("python", "-m", "tests.differential.soak")
    if provider == "plugin":
        session.run(*WITH_PLUGIN, *command, *install_plugin(session))
    else:
        install(session, provider, *GROUPS("test"))
        session.run(*command, *session.posargs)


@nox.session(default=False)
def torchserve(session):
    """examples/torchserve in a real TorchServe. It needs Java 17, and installs PyTorch."""
    require_simulator(session)
    install(session, "migraphx", *GROUPS("test", "torchserve"))
    pytest(session, "-m", "torchserve")


@nox.session(default=False)
@nox.parametrize("build", (*PROVIDERS, "cpu"), ids=(*PROVIDERS, "cpu"))
def libraries(session, build):
    """Six more libraries under `ortrocm run`. It installs PyTorch."""
    require_simulator(session)
    install(session, build, *GROUPS("test", "heavy-libraries"))
    session.install("--no-deps", *GROUPS("heavy-libraries-alone"))
    session.run("python", "-m", "pytest", "tests/libraries/heavy", *session.posargs)


@nox.session(default=False, reuse_venv=False)
def hardware(session):
    """The suite for a real GPU. Arguments tell pip which ONNX Runtime to install."""
    session.install(".", "numpy", "onnx", *GROUPS("test"))
    session.install(*session.posargs or ["onnxruntime-migraphx"])
    report = f"--report={BUILD / 'hardware-report.md'}"
    session.run("python", "-m", "pytest", "tests/real_gpu", "-v", "--rocm-required", report)


@nox.session(default=False)
@nox.parametrize("provider", PROVIDERS, ids=PROVIDERS)
def benchmarks(session, provider):
    """Measures the figures in docs/performance.md. Name some to run only those."""
    require_simulator(session)
    install(session, provider, *GROUPS("benchmarks"))
    install_libraries(session)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False)
@nox.parametrize("wheel", (*MIGRAPHX_WHEELS, "plugin"), ids=(*MIGRAPHX_WHEELS, "plugin"))
def footprint(session, wheel):
    """The benchmark of MIGraphX's GPU memory, on each wheel and on the plugin."""
    require_simulator(session)
    if wheel == "plugin":
        install_plugin(session)
    else:
        install(session, "migraphx", f"onnxruntime-migraphx=={wheel}", *GROUPS("test"))
    on_host = ("python", "-m", "tests.simulator", "radeon")
    launcher = WITH_PLUGIN if wheel == "plugin" else ()
    session.run(*launcher, *on_host, "python", "-m", "benchmarks.migraphx_footprint")
