"""Finds the installed ONNX Runtime's files without importing it."""

import importlib.util
from pathlib import Path

ROCM_PROVIDER_FILE = "libonnxruntime_providers_rocm.so"
MIGRAPHX_PROVIDER_FILE = "libonnxruntime_providers_migraphx.so"
PROVIDER_FILES = (ROCM_PROVIDER_FILE, MIGRAPHX_PROVIDER_FILE)

INSTALL_ADVICE = (
    "Install exactly one of onnxruntime-rocm, onnxruntime-migraphx (AMD GPUs) and onnxruntime "
    "(CPU only), after uninstalling the others: they overwrite one another. "
    "ortrocm's extras [rocm], [migraphx] and [cpu] bring them."
)


def package_folder() -> Path | None:
    try:
        spec = importlib.util.find_spec("onnxruntime")
    except ValueError:  # sys.modules holds something that was never imported
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def provider_libraries() -> list[Path]:
    """The AMD providers' libraries, ROCm's first."""
    folder = package_folder()
    paths = [folder / "capi" / name for name in PROVIDER_FILES] if folder else []
    return [path for path in paths if path.exists()]
