"""What the node tests are known to do on both targets, and the check that it only improves.

failures.txt lists the tests that end in a wrong answer, an error or a crash, and on_gpu.txt those
that have been right on the GPU. The first may only shrink, and the second only grow.
"""

from pathlib import Path

FAILED = ("wrong", "error", "crash")
FAILURES = Path(__file__).with_name("failures.txt")
ON_GPU = FAILURES.with_name("on_gpu.txt")
# Of the tests that are known to be right on the GPU, this share must stay there.
STAYING = 0.98


class Comparison:
    """One run's outcomes, by each test's name, against the two lists."""

    def __init__(self, outcomes, failures=FAILURES, on_gpu=ON_GPU):
        self._outcomes, self._files = outcomes, (failures, on_gpu)
        self._failures, self._on_gpu = (set(path.read_text().split()) for path in self._files)
        self.new_failures = self._ending(*FAILED) - self._failures
        self.mended = self._ending("gpu", "cpu") & self._failures
        self.were_on_gpu = self._ending("gpu", "cpu", *FAILED) & self._on_gpu
        self.left_gpu = self.were_on_gpu - self._ending("gpu")

    def problems(self):
        if not self._ending("gpu", "cpu", *FAILED):
            yield "Stock passes none of these tests, so nothing was checked."
        if self.new_failures:
            yield f"These fail, and are not in {FAILURES.name}: {_listed(self.new_failures)}"
        if self.mended:
            yield f"These pass, so --update must take them off the list: {_listed(self.mended)}"
        if len(self.left_gpu) > (1 - STAYING) * len(self.were_on_gpu):
            yield f"Under {STAYING:.0%} stayed on the GPU. These left it: {_listed(self.left_gpu)}"

    def update(self):
        """Records what has improved. It never excuses a test that got worse."""
        self._failures -= self.mended
        self._on_gpu |= self._ending("gpu")
        self.mended = set()
        for path, names in zip(self._files, (self._failures, self._on_gpu), strict=True):
            path.write_text("".join(f"{name}\n" for name in sorted(names)))

    def _ending(self, *outcomes):
        return {name for name, outcome in self._outcomes.items() if outcome in outcomes}


def _listed(names):
    return " ".join(sorted(names))
