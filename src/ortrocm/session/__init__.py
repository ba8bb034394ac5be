"""The drop-in session: creating one, and all the ways to run it."""

from ortrocm.errors import ProviderError
from ortrocm.installation import INSTALL_ADVICE


def session_class(*, required: bool = False) -> type:
    """InferenceSession; without a working ONNX Runtime, a class that says what to install."""
    try:
        from onnxruntime import InferenceSession as _  # noqa: F401
    except ImportError as error:
        message = f"ONNX Runtime cannot be imported: {error}. {INSTALL_ADVICE}"
        if required:
            raise ProviderError(message) from error

        def refuse(*_: object, **__: object) -> None:
            raise ProviderError(message)

        return type("InferenceSession", (), {"__init__": refuse})

    from ortrocm.session.inference_session import InferenceSession

    return InferenceSession
