"""Which ONNX Runtime is published for which ROCm. Rows for one ROCm are in order of preference."""

from dataclasses import dataclass

ROCM, MIGRAPHX, STOCK = "onnxruntime-rocm", "onnxruntime-migraphx", "onnxruntime"
PLUGIN, MIGRAPHX_LIBS = "onnxruntime-ep-migraphx", "migraphx-libs"

ROCM_GUIDE = "https://rocm.docs.amd.com/en/latest/install/rocm.html"
AMD_PAGE = "https://rocm.docs.amd.com/projects/ai-ecosystem/en/latest/inference/onnxruntime.html"
MIGRAPHX_PAGE = "https://rocm.docs.amd.com/projects/ai-ecosystem/en/latest/inference/migraphx.html"
_ORT_PAGE = "https://onnxruntime.ai/docs/execution-providers/ROCm-ExecutionProvider.html"
_PULL = "https://github.com/microsoft/onnxruntime/pull/"
_RADEON = "https://repo.radeon.com/rocm/manylinux/"
_PYPI = "the wheels' own tags and RUNPATH, on PyPI"

STOCK_FOR_PLUGIN = (1, 29, 0)  # AMD_PAGE
FIRST_FOR_NUMPY_2 = (1, 19)  # ONNX Runtime's release notes

Release = tuple[int, ...]


@dataclass(frozen=True)
class Wheel:
    rocm: Release
    name: str
    version: str  # empty for the newest
    pythons: tuple[str, ...]
    arguments: tuple[str, ...]  # of `pip install`
    source: str
    glibc: Release = (2, 28)

    def __str__(self) -> str:
        return f"AMD's {self.name} {self.version}" if self.version else f"{self.name} from PyPI"


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


def _radeon(rocm: Release, name: str, version: str, pythons: str, source: str) -> Wheel:
    folder = f"{_RADEON}rocm-rel-{dotted(rocm).removesuffix('.0')}/"
    arguments: tuple[str, ...] = ("--no-index", "--no-deps", "-f", folder, name)
    if rocm < (6, 1):  # pip finds no version in this file's name
        file = f"onnxruntime_rocm-inference-{version}.0-cp310-cp310-linux_x86_64.whl"
        arguments = ("--no-deps", folder + file)
    return Wheel(rocm, name, version, tuple(pythons.split()), arguments, source)


def _pypi(name: str) -> Wheel:
    pythons = ("3.10", "3.11", "3.12", "3.13", "3.14")
    return Wheel((7, 2), name, "", pythons, (name,), _PYPI, glibc=(2, 34))


def _multi_arch(rocm: Release) -> Wheel:
    address = (
        "https://rocm.frameworks.amd.com/whl-multi-arch/onnxruntime-migraphx/onnxruntime_migraphx-"
        f"1.23.2%2Brocm{dotted(rocm)}-cp312-cp312-manylinux_2_27_x86_64.manylinux_2_28_x86_64.whl"
    )
    return Wheel(rocm, MIGRAPHX, f"1.23.2+rocm{dotted(rocm)}", ("3.12",), (address,), AMD_PAGE)


def _plugin(rocm: Release, migraphx: str, pythons: str) -> Wheel:
    """The local versions exist only on AMD's indexes; PyPI has a placeholder of the same name."""
    tag, index = f"+rocm{dotted(rocm)}", "https://stable.repo.amd.com/rocm/{}/whl-next/"
    arguments = (
        *("--extra-index-url", index.format("onnxruntime")),
        *("--extra-index-url", index.format("migraphx")),
        *(f"{PLUGIN}==1.0.0{tag}", f"{MIGRAPHX_LIBS}=={migraphx}{tag}"),
    )
    return Wheel(rocm, PLUGIN, f"1.0.0{tag}", tuple(pythons.split()), arguments, AMD_PAGE)


WHEELS = (
    _radeon((6, 0, 2), ROCM, "1.17", "3.10", _ORT_PAGE),
    _radeon((6, 1, 3), ROCM, "1.17", "3.10", _ORT_PAGE),
    *(_radeon((6, 2, patch), ROCM, "1.18", "3.10", _ORT_PAGE) for patch in (4, 3, 0)),
    *(_radeon((6, 3, patch), ROCM, "1.19", "3.10 3.12", _ORT_PAGE) for patch in (1, 0)),
    *(_radeon((6, 4, patch), ROCM, "1.21", "3.10 3.12", _ORT_PAGE) for patch in (4, 3, 2, 1, 0)),
    _radeon((7, 0, 0), ROCM, "1.22", "3.10 3.12", _ORT_PAGE),
    # The links to 7.1.1's wheels are dead (pull request 32159).
    _radeon((7, 1, 0), MIGRAPHX, "1.23", "3.10 3.12", f"{_PULL}27061"),
    _pypi(MIGRAPHX),
    _pypi(ROCM),
    # These three are known only from other projects' install steps, which all use Python 3.12.
    *(_radeon((7, 2, patch), MIGRAPHX, "1.23", "3.12", _RADEON) for patch in (4, 3, 2)),
    *(_radeon((7, 2, patch), MIGRAPHX, "1.23", "3.10 3.12", f"{_PULL}28032") for patch in (1, 0)),
    _multi_arch((7, 14, 1)),
    _multi_arch((7, 14, 0)),
    _plugin((10, 0, 0), "2.17.0", "3.12 3.14"),
    _plugin((10, 1, 0), "2.18.0", "3.12"),
    _plugin((10, 2, 0), "2.19.0", "3.12"),
)


def published_for(rocm: Release) -> list[Wheel]:
    """Patch releases share their interfaces, so any of them serves if this one has no row."""
    rows = [wheel for wheel in WHEELS if wheel.rocm[:2] == rocm[:2]]
    return sorted(rows, key=lambda wheel: wheel.rocm != rocm[: len(wheel.rocm)])
