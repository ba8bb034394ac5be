"""Takes each step on ortrocm and on stock, and judges what ortrocm did."""

import gc
import time

import ortrocm
from tests.differential.program import Error, Program, outcome
from tests.differential.room import may_fill_gpu
from tests.differential.watchdog import watchdog


def is_shortage(result):
    if not isinstance(result, Error):
        return False
    told_to_callback = result.kind == "callback" and result.text.startswith("Out of memory")
    return told_to_callback or result.kind == "OutOfMemoryError"


def is_closed(result):
    return result == Error("OrtRocmError", "") and "closed" in result.text


class Comparison:
    """One program's life. `stock` takes a step there; `journal` is told of each step beforehand."""

    def __init__(self, driver, stock, folder, journal):
        self.driver, self.stock, self.journal = driver, stock, journal
        self.footprints = {}  # by session, until the program ends
        self._program = Program(ortrocm.InferenceSession, folder)
        self._allocated_at_start = driver.gpu.allocated
        driver.bad_frees = driver.host_spills = 0
        self._room = driver.gpu.total
        self._refusal = (0, 1)  # the number of the allocation, and how many in a row
        self._refusals_to_blame = 0

    def set_up_driver(self, **settings):
        self.journal(f"the driver has {settings}")
        for name, value in settings.items():
            setattr(self.driver, name, value)

    def leave_room(self, size):
        """Another program takes all of the GPU but `size` bytes, or as much as is free."""
        self.journal(f"another program leaves {size} bytes")
        gpu = self.driver.gpu
        self._room = size
        ours = max(gpu.hip_own + self._allocated_at_start + size, gpu.held)
        self.driver.occupy(compute=max(gpu.total - ours, 0))

    def refuse(self, number, in_a_row):
        self.journal(f"allocation {number} from now is refused, {in_a_row} in a row")
        self._refusal = number, in_a_row

    def refuse_none(self):
        self.journal("no allocation is refused")
        self._refusal = 0, 1

    def ours(self, step, *arguments):
        """Takes a step on ortrocm alone. The driver refuses allocations only meanwhile."""
        self.journal(f"{step}{arguments}")
        driver, before = self.driver, self._refusal
        driver.failing_allocation, driver.failures_in_a_row = before
        with watchdog():
            result = outcome(getattr(self._program, step), *arguments)
        self._refusal = after = driver.failing_allocation, driver.failures_in_a_row
        driver.failing_allocation = 0
        self._refusals_to_blame = before[1] - after[1] + bool(before[0] and not after[0])
        assert not driver.bad_frees, "memory was freed twice"
        assert not driver.host_spills, "a library took host memory in place of the GPU's"
        return result

    def both(self, step, name, *arguments, size=0):
        """Returns what both gave, or None where ortrocm had a right to run out of memory."""
        result = self.ours(step, name, *arguments)
        if self.excused(result, name, size):
            return None
        self.same(result, self.stock(step, name, *arguments))
        return [result]

    def excused(self, result, name, size, beside=()):
        """Whether this is a shortage. One that nothing explains fails the test.

        `beside` are the sessions and sizes of the runs in other threads.
        """
        if not is_shortage(result):
            return False
        footprint = self.footprints[name]
        others = [(self.footprints[other], n) for other, n in beside if other != name]
        full = may_fill_gpu(self._room, self.footprints.values(), [(footprint, size), *others])
        if not full and not footprint.may_pass_limit(size):
            assert self._refusals_to_blame, f"out of memory, with room to spare: {result.text}"
            self._refusals_to_blame -= 1
        return True

    @staticmethod
    def same(ours, stocks):
        assert ours == stocks, f"unlike stock: ortrocm gave {ours}, and stock {stocks}"

    def check_limits(self):
        for name, session in self._program.sessions.items():
            limit, peak = self.footprints[name].limit, session.memory_usage().peak
            assert not limit or peak <= limit, f"over the limit: {peak} bytes of {limit}"

    def finish(self):
        """Drops everything, and returns the bytes that the driver did not get back."""
        self.driver.occupy(compute=0)
        self.stock("drop_all")
        with watchdog():
            self._program.drop_all()
            # An allocator may keep the blocks of values that outlived their session until it is
            # next asked to give memory back.
            self._program.create("last", "matmul", {})
            self._program.close("last")
            self._program.drop_all()
            deadline = time.monotonic() + 5  # a timer may be unloading a session just now
            while self.driver.gpu.allocated > self._allocated_at_start:
                if time.monotonic() > deadline:
                    break
                gc.collect()
        return self.driver.gpu.allocated - self._allocated_at_start

    def add_session(self, name, footprint, unload_after=None):
        """Returns whether there was room for it."""
        self.footprints[name] = footprint
        keywords = {"memory_limit": footprint.limit, "unload_after": unload_after}
        result = self.ours("create", name, footprint.kind, keywords)
        if self.excused(result, name, 0):
            del self.footprints[name]
            return False
        self.same(result, self.stock("create", name, footprint.kind, {}))
        return True
