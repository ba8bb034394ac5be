"""What Ray has assigned to the task or actor that this process runs. It never imports Ray."""

import os
import sys
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Assignment:
    mask: str  # the GPUs, as HIP_VISIBLE_DEVICES would name them
    share: Fraction | None  # None for whole GPUs


def assignment() -> Assignment | None:
    ray = sys.modules.get("ray")
    if not hasattr(ray, "get_runtime_context") or not ray or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    if not (ids := context.get_accelerator_ids().get("GPU")):
        return None
    # Ray counts in ten-thousandths.
    amount = Fraction(round(context.get_assigned_resources().get("GPU", 1) * 10_000), 10_000)
    mask = ",".join(ids)
    # Before 2.45, Ray puts these ids in ROCr's variable, and HIP's counts among what that leaves.
    if os.environ.get("ROCR_VISIBLE_DEVICES") == mask and "HIP_VISIBLE_DEVICES" not in os.environ:
        mask = ",".join(map(str, range(len(ids))))
    return Assignment(mask, amount if 0 < amount < 1 else None)
