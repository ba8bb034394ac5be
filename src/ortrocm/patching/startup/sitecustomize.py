"""Calls ortrocm.patch() when the program imports ONNX Runtime.

Every Python below `ortrocm run` starts with this file, so it imports next to nothing, and must
work in older Pythons and in those that lack ortrocm.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "onnxruntime":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _patch()

            spec.loader.exec_module = execute_and_patch
        return spec


def _patch() -> None:
    try:
        from ortrocm import patch
    except ImportError as error:
        import warnings

        message = (
            f"Sessions in this process are not ortrocm's, and have no limit: {error}. "
            f"Install ortrocm for {sys.executable}."
        )
        if os.environ.get("ORTROCM_REQUIRE_GPU") == "1":
            raise RuntimeError(message) from error
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        patch()


def _run_hidden_sitecustomize() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    if "onnxruntime" in sys.modules:  # a .pth file has imported it
        _patch()
    _run_hidden_sitecustomize()
