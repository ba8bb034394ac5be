"""Unpacks Debian's packages of ROCm 7 into a folder. Nothing is installed."""

import getpass
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

LIBRARIES = Path("usr/lib/x86_64-linux-gnu")
MIGRAPHX = "libmigraphx_c.so.3.0"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Sid's MIGraphX 7.1.1 was built against ROCm 6, while ONNX Runtime's provider asks for 7. A process
# must have one HIP, so the old names lead to experimental's ROCm 7, which has all their symbols.
_RENAMED = {
    "libamdhip64.so.6": "libamdhip64.so.7",
    "libhiprtc.so.6": "libhiprtc.so.7",
    "librocblas.so.4": "librocblas.so.5",
}
_LEFT_OUT = {"libamdhip64-6", "libhiprtc6", "librocblas4", "libhipblaslt1", "libmiopen-tests-data"}
# MIOpen compiles kernels at run time, and they include these headers.
_HIP_HEADERS = "libamdhip64-dev"


class UnavailableError(RuntimeError):
    def __str__(self):
        return f"The ROCm 7 libraries cannot be had here. {super().__str__()}"


def unpack(folder):
    """Fills `folder` with the packages' files, and lists their versions in packages.txt."""
    mirror = _mirror()
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        archives = _download(Path(scratch), mirror)
        for archive in archives:
            _run("dpkg-deb", "--extract", archive, folder)
    (folder / "packages.txt").write_text("".join(f"{archive.stem}\n" for archive in archives))
    libraries = folder / LIBRARIES
    for name in (MIGRAPHX, *_RENAMED.values()):
        if not (libraries / name).exists():
            raise UnavailableError(
                f"Debian's packages have changed, and no longer hold {name}. Compare "
                f"{folder / 'packages.txt'} with the names in {__file__}."
            )
    for old, new in _RENAMED.items():
        (libraries / old).symlink_to(new)
    _write_empty_hipblaslt(libraries)


def _mirror():
    """The Debian archive that this machine's apt uses."""
    system = platform.freedesktop_os_release()
    if system["ID"] != "debian" or not shutil.which("apt-get"):
        raise UnavailableError(
            f"They come through Debian's apt, and this machine runs {system['PRETTY_NAME']}. "
            "Use a Debian container."
        )
    release = system.get("VERSION_CODENAME", "sid")
    query = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirrors = _run("apt-get", *query, f"Release: {release}", "Component: main").split()
    if not mirrors:
        raise UnavailableError(f"apt has no source for Debian {release}. Add one to its sources.")
    return mirrors[0]


def _download(scratch, mirror):
    """Returns the archives of MIGraphX and all that it needs, down to the C library."""
    for name in ("lists/partial", "empty"):
        (scratch / name).mkdir(parents=True)
    sources = (f"deb [signed-by={_KEYRING}] {mirror} {s} main\n" for s in ("sid", "experimental"))
    (scratch / "sources.list").write_text("".join(sources))
    (scratch / "status").touch()  # With an empty status, apt takes nothing for installed.
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": scratch / "empty",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": scratch / "status",
        "Dir::Cache": scratch,
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": getpass.getuser(),
    }
    lines = [f'{name} "{value}";\n' for name, value in settings.items()]
    # The machine's own hooks would refresh the machine's own caches.
    lines += [f"#clear APT::Update::Post-Invoke{kind};\n" for kind in ("", "-Success")]
    (scratch / "apt.conf").write_text("".join(lines))

    apt = ("apt-get", "--config-file", scratch / "apt.conf")
    _run(*apt, "update", "--error-on=any")
    apt += ("--target-release", "experimental")
    plan = _run(*apt, "--simulate", "install", "libmigraphx-c3")
    needed = set(re.findall(r"^Inst (\S+)", plan, re.MULTILINE)) - _LEFT_OUT
    _run(*apt, "download", *sorted(needed), _HIP_HEADERS, cwd=scratch)
    return sorted(scratch.glob("*.deb"))


def _write_empty_hipblaslt(libraries):
    """hipBLASLt takes 257 MB, and MIGraphX can be told to use rocBLAS. It only has to link."""
    gpu_target = next(libraries.glob("migraphx/lib/libmigraphx_gpu.so.*"))
    imports = _run("nm", "--dynamic", "--undefined-only", gpu_target)
    names = re.findall(r" U (\w*hipblaslt\w*)", imports, re.IGNORECASE)
    source = "".join(f"int {name}(void) {{ return 0; }}\n" for name in names)
    library = libraries / "libhipblaslt.so.1"
    flags = ("-shared", "-fPIC", f"-Wl,-soname,{library.name}")
    _run("cc", *flags, "-xc", "-", "-o", library, input=source)


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode != 0:
        raise UnavailableError(f"{command[0]} failed:\n{result.stdout[-2000:]}{result.stderr}")
    return result.stdout
