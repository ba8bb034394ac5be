"""Finds out whether a session would reach the GPU, and if not, why.

Vendor code runs only in child processes, so a crash or a hang there is one more finding.
"""

import ortrocm
from ortrocm.doctor.child import Progress
from ortrocm.doctor.finding import Diagnosis


def diagnose(model: str | None = None, progress: Progress = lambda _: None) -> Diagnosis:
    if ortrocm._import_failure:
        from ortrocm.doctor import extension

        return Diagnosis(None, None, [extension.explain(str(ortrocm._import_failure.__cause__))])
    from ortrocm.doctor import examination

    return examination.examine(model, progress)
