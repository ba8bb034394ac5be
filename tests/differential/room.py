"""Says whether a step may run out of memory.

The figures are upper bounds on what a correct library needs, whatever its allocator: a step
that fits by them must succeed. Cached memory is in none of them, since it can be given back.
"""

from dataclasses import dataclass

from tests.simulator.hosts import MIB
from tests.support import AMD, MIGRAPHX

WEIGHTS = 4 * MIB  # a few KiB, in the driver's blocks of 2 MiB
ROUNDING = 8 * MIB  # a run's tensors, in those blocks
SEARCH = 32 * MIB  # the workspace that the ROCm provider offers MIOpen's algorithm search
HEADROOM = 0.1  # the share of free memory that ortrocm leaves alone


def handle_count(kind):
    """How many BLAS and MIOpen handles one thread's run makes, as counted on stock."""
    if AMD == MIGRAPHX:
        return 2
    return 6 if kind == "loop" else 4  # two for the thread, and two for each graph's stream


@dataclass
class Footprint:
    """What the program has asked of one session, as far as memory goes. Sizes are in bytes."""

    kind: str
    handles: int  # BLAS workspaces, which it keeps for each thread that has run at once
    limit: int | None = None
    threads: int = 1  # the most that have run at once
    largest: int = 0  # of all its inputs
    bound: int = 0  # the largest input of its present binding
    kept: int = 0  # the output that the program has kept

    @property
    def tensors(self):
        """What it holds between runs, besides handles."""
        held = WEIGHTS + 2 * self.bound + self.kept + ROUNDING * bool(self.bound or self.kept)
        if AMD == MIGRAPHX:
            # The last program keeps its scratch, and one live tensor pins a whole arena region.
            held += self.largest * (12 if self.bound or self.kept else 4)
        elif self.kind == "loop" and (self.bound or self.kept):
            # This model keeps ONNX Runtime's arena. As on stock, a value on the GPU keeps all of
            # that, and once its native session has gone nothing can shrink it.
            held += self.largest * 12 * self.threads
        return held

    @property
    def at_rest(self):
        return self.tensors + self.threads * self.handles

    def working(self, size):
        """What a run adds, if none of its tensors shares memory with another."""
        if AMD == MIGRAPHX:
            return ROUNDING + 8 * size  # scratch, and input and output in an arena that doubles
        return ROUNDING + 4 * size + SEARCH * self.kind.startswith("conv")

    def may_pass_limit(self, size):
        """Other threads are no excuse: runs that each fit alone must all succeed."""
        return bool(self.limit) and self.handles + self.tensors + self.working(size) > self.limit


def may_fill_gpu(room, footprints, runs):
    """`room` is what other programs leave; `runs` are the (footprint, size) that overlap."""
    # An idle model must be unloaded. Only values on the GPU may keep some of its memory.
    running = [footprint for footprint, _ in runs]
    staying = (f for f in footprints if f.bound or f.kept or any(f is r for r in running))
    need = sum(footprint.at_rest for footprint in staying)
    need += sum(footprint.working(size) for footprint, size in runs)
    return need > room * (1 - HEADROOM)
