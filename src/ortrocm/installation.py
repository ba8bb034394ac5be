"""Finds the files of the installed ONNX Runtime and of AMD's plugin, without importing either."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

ROCM_PROVIDER_FILE = "libonnxruntime_providers_rocm.so"
MIGRAPHX_PROVIDER_FILE = "libonnxruntime_providers_migraphx.so"
PROVIDER_FILES = (ROCM_PROVIDER_FILE, MIGRAPHX_PROVIDER_FILE)
PLUGIN_PACKAGE = "onnxruntime_ep_migraphx"
PLUGIN_FILE = "libmigraphx-ep.so"

INSTALL_ADVICE = (
    "Install exactly one of onnxruntime-rocm, onnxruntime-migraphx (AMD GPUs) and onnxruntime "
    "(CPU only), after uninstalling the others: they overwrite one another. "
    "ortrocm's extras [rocm], [migraphx] and [cpu] bring them. "
    "On ROCm 10, keep onnxruntime and add AMD's onnxruntime-ep-migraphx and migraphx-libs."
)
PLUGIN_ADVICE = "Install AMD's onnxruntime-ep-migraphx and migraphx-libs for your ROCm release."


class Plugin(NamedTuple):
    library: Path
    migraphx: Path | None  # its C API in the migraphx_libs package; None means the system's


def package_folder(package: str = "onnxruntime") -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # sys.modules holds something that was never imported
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def provider_libraries() -> list[Path]:
    """The AMD providers' libraries, ROCm's first."""
    folder = package_folder()
    paths = [folder / "capi" / name for name in PROVIDER_FILES] if folder else []
    return [path for path in paths if path.exists()]


def plugin() -> Plugin | None:
    """Where AMD's MIGraphX plugin is installed, if it is."""
    library = _find(PLUGIN_PACKAGE, f"{PLUGIN_FILE}*")
    return Plugin(library, _find("migraphx_libs", "libmigraphx_c.so.*")) if library else None


def plugin_prerequisites() -> list[Path]:
    """The libraries to load before the plugin, which needs them and does not say where they are."""
    found = plugin()
    paths = (_find("onnxruntime", "capi/libonnxruntime.so.*"), found and found.migraphx)
    return [path for path in paths if path]


def hip_clients() -> list[Path]:
    """The libraries whose linkage decides which HIP a session runs on, in the order of loading."""
    if (built_in := provider_libraries()) or not (found := plugin()):
        return built_in
    paths = (found.migraphx, _find("migraphx_libs", "libmigraphx_gpu.so*"), found.library)
    return [path for path in paths if path]


def _find(package: str, pattern: str) -> Path | None:
    folder = package_folder(package)
    return min(folder.glob(pattern), default=None) if folder else None
