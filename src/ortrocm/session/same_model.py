"""Makes sessions later of a model as it is now, though its files or options change meanwhile."""

import contextlib
import os
from typing import Any

import onnxruntime

from ortrocm.model.source import ModelSource
from ortrocm.ort import copying
from ortrocm.session.inference_session import InferenceSession


class SameModel:
    def __init__(self, model: str | bytes | os.PathLike[str], options: Any) -> None:
        can_copy = options and not copying.obstacle(options)
        self._options = copying.copy(options) if can_copy else options
        given = model if isinstance(model, bytes) else os.fspath(model)
        self._source = ModelSource(given, self._options or onnxruntime.SessionOptions())
        self._source.confirm()
        self._copies: list[object] = []  # of files that have gone; a session may load them again

    def session(self, **keywords: Any) -> InferenceSession:
        """Raises ModelChanged if the same weights cannot be had."""
        self._source.forget_changes()
        with contextlib.ExitStack() as on_failure:
            with self._source.again() as (model, copy):
                session = InferenceSession(model, self._options, **keywords)
                on_failure.enter_context(session)
            on_failure.pop_all()
        self._copies.append(copy)
        return session
