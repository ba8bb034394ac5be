"""Finds a test's fallbacks on the CPU, and the GPU memory that it leaks."""

import gc
from dataclasses import dataclass, field

from ortrocm.loading import registry
from ortrocm.memory import process_limit
from ortrocm.sizes import format_size


@dataclass
class Watch:
    """One test under `rocm_strict`."""

    fallbacks: int
    passed: bool = False
    begun: bool = False
    # As the test begins. Sessions that wider fixtures have opened may grow, and may stay.
    sessions: set[int] = field(default_factory=set)
    other_bytes: int = 0

    def begin(self) -> None:
        if not self.begun:
            gc.collect()
            self.begun, self.sessions = True, set(registry.open_sessions())
            self.other_bytes = self._held_by_others()

    def fallback(self) -> str | None:
        count, self.fallbacks = self.fallbacks, registry.cpu_fallbacks.count
        if count == self.fallbacks:
            return None
        return f"A session fell back on the CPU: {registry.cpu_fallbacks.last}"

    def leak(self) -> str | None:
        gc.collect()
        size = self._held_by_others() - self.other_bytes
        left_open = len(set(registry.open_sessions()) - self.sessions)
        if size <= 0 and not left_open:
            return None
        amount = f"{format_size(size)} of GPU memory" if size > 0 else "GPU memory"
        return (
            f"The test leaks {amount}, and leaves {left_open} session(s) open. Close its "
            "sessions, and drop their IOBindings and device OrtValues."
        )

    def _held_by_others(self) -> int:
        earlier = (s for serial, s in registry.open_sessions().items() if serial in self.sessions)
        return process_limit.held() - sum(session.account.usage().held for session in earlier)
