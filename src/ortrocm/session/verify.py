"""`ortrocm.verify`. Importing it does not import ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ortrocm.session import session_class
from ortrocm.verification.result import Verification


def verify(
    model: str | bytes | os.PathLike[str],
    feed: Mapping[str, Any] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    save_case: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Verification:
    """Runs a model on the GPU and on the CPU. If they differ, finds the first node at fault.

    feed: the inputs. Without it they are made up, in the given `shapes`.
    rtol, atol: bounds on each element's error, in place of the rule that sessions use.
    save_case: a folder for the smallest model and input that still fail. They may hold weights.

    The other keywords are those of InferenceSession. The result is true if the verdict is "same".
    """
    session_class(required=True)
    from ortrocm.session.verifier import Verifier

    return Verifier(model, rtol, atol, save_case, keywords).verify(feed, shapes or {})
