"""Says whether a step may run out of memory.

The figures are upper bounds on what a correct library needs, whatever its allocator: a step
that fits by them must succeed. Cached memory is in none of them, since it can be given back.
"""

from dataclasses import dataclass

from tests.differential.models import RANDOM_KINDS
from tests.simulator.hosts import MIB
from tests.support import AMD, MIGRAPHX

WEIGHTS = 4 * MIB  # a few KiB, in the driver's blocks of 2 MiB
ROUNDING = 8 * MIB  # a run's tensors, in those blocks
SEARCH = 32 * MIB  # the workspace that the ROCm provider offers MIOpen's algorithm search
KEPT_SHARE = 0.1  # of free memory, for the programs that MIGraphX has compiled for other shapes


def handle_count(kind):
    """How many BLAS and MIOpen handles one thread's run makes, as counted on stock."""
    if AMD == MIGRAPHX:
        return 2
    return 6 if kind == "loop" else 4  # two for the thread, and two for each graph's stream


@dataclass(eq=False)
class Footprint:
    """What the program has asked of one session, as far as memory goes. Sizes are in bytes."""

    kind: str
    handles: int  # BLAS workspaces, which it keeps for each thread that has run at once
    limit: int | None = None
    threads: int = 1  # the most that have run at once
    largest: int = 0  # of all its inputs
    bound: int = 0  # the largest input of its present binding
    kept: int = 0  # the output that the program has kept
    lost_file: str | None = None  # the one whose weights have been written over

    @property
    def must_stay(self):
        """Whether it would not come back the same, if it were unloaded."""
        return bool(self.lost_file) or self.kind in RANDOM_KINDS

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
        return self.tensors + self.threads * self.handles + self.handles_of_creation

    @property
    def handles_of_creation(self):
        """As on stock, the creating thread keeps two if another runs first. A reload frees them."""
        return self.handles // 2 if self.must_stay and AMD != MIGRAPHX else 0

    def working(self, size):
        """What a run adds, if none of its tensors shares memory with another."""
        if AMD == MIGRAPHX:
            return ROUNDING + 8 * size  # scratch, and input and output in an arena that doubles
        return ROUNDING + 4 * size + SEARCH * self.kind.startswith("conv")

    @property
    def with_caches(self):
        """The most that it may hold while idle, if nothing asks it to give memory back."""
        arena = 12 * self.largest  # ONNX Runtime's doubles as it grows
        most = self.at_rest + self.threads * (self.working(self.largest) + arena)
        return max(most, self.limit or 0)

    def may_pass_limit(self, size):
        """Other threads are no excuse: runs that each fit alone must all succeed."""
        held = self.handles + self.handles_of_creation + self.tensors
        return bool(self.limit) and held + self.working(size) > self.limit


def need(footprints, runs, *, for_all=False):
    """The room in which the (footprint, size) `runs` that overlap must succeed.

    Idle models must be unloaded for them where that is possible, unless it is the room `for_all`.
    """
    running = [footprint for footprint, _ in runs]
    staying = (f for f in footprints if for_all or f.must_stay or f.bound or f.kept or f in running)
    return sum(f.at_rest for f in staying) + sum(f.working(size) for f, size in runs)


def left_for_others(room, footprints):
    """What another process must be able to take, when no model is running."""
    return int(room * (1 - KEPT_SHARE)) - sum(footprint.with_caches for footprint in footprints)
