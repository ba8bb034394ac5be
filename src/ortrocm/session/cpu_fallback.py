"""Says so when a session that was meant for the GPU runs elsewhere."""

import logging

from ortrocm.errors import CpuFallbackWarning, OrtRocmError, ProviderError, warn
from ortrocm.providers.options import CPU
from ortrocm.session import registry

log = logging.getLogger(__name__)


class GpuUnavailable(Exception):
    """The session can only run on the CPU. The text gives the cause and the fix."""

    def __init__(self, reason: str, kind: type[OrtRocmError] = ProviderError) -> None:
        super().__init__(reason)
        self.kind = kind


def announce(provider: str, reason: str, require_gpu: bool) -> None:
    if provider != CPU:
        log.warning("Running on %s, because %s", provider, reason)
    elif require_gpu:
        raise ProviderError(f"require_gpu is set, but {reason}")
    else:
        registry.cpu_fallbacks.add(reason)
        advice = f'Pass providers=["{CPU}"] if that is intended, or require_gpu=True for an error.'
        warn(f"Running on the CPU: {reason}\n{advice}", CpuFallbackWarning)
