"""Takes each step on ortrocm and on stock, and judges what ortrocm did."""

import gc
import os
import subprocess
import sys
import time

import ortrocm
from tests.differential import room
from tests.differential.models import RANDOM_KINDS
from tests.differential.program import Error, Program, outcome
from tests.support import AMD, MIGRAPHX

_PLAIN_RUNS = ("run", "run_with_ort_values")


def is_shortage(result):
    if not isinstance(result, Error):
        return False
    told_to_callback = result.kind == "callback" and result.text.startswith("Out of memory")
    return told_to_callback or result.kind == "OutOfMemoryError"


def is_closed(result):
    return result == Error("OrtRocmError", "") and "closed" in result.text


def says_why_it_cannot_come_back(result, footprint):
    """Whether this is ortrocm's own error, and names the lost file or the random numbers."""
    if not isinstance(result, Error) or not footprint.must_stay:
        return False
    reason = os.path.basename(footprint.lost_file) if footprint.lost_file else "random"
    is_ortrocms = result.kind == "callback" or "OrtRocmError" in result.classes
    return is_ortrocms and reason in result.text.lower()


class Comparison:
    """One program's life. `stock` takes a step there; `journal` is told of each step beforehand."""

    def __init__(self, driver, stock, folder, journal):
        self.driver, self.stock, self.journal = driver, stock, journal
        self.footprints = {}  # by session, until the program ends
        self._program = Program(ortrocm.InferenceSession, folder)
        self._allocated_at_start = driver.gpu.allocated
        driver.bad_frees = driver.host_spills = 0
        self.capacity = self._room = driver.gpu.total
        self._refusal = (0, 1)  # the number of the allocation, and how many in a row
        self._refusals_to_blame = 0
        self._stopped = set()  # the sessions whose model a refusal has ended in this step
        self._on_timers = set()  # the sessions that unload when they are idle
        self._may_need_reload = set()  # the sessions that may have met a shortage
        self._ready_for = {}  # by session: the size of the input that it has just answered

    @property
    def held(self):
        """The bytes that this program has on the GPU."""
        return self.driver.gpu.allocated - self._allocated_at_start

    def set_up_driver(self, **settings):
        self.journal(f"the driver has {settings}")
        for name, value in settings.items():
            setattr(self.driver, name, value)

    def shrink_gpu(self, size):
        """Another program takes all of the GPU but `size` bytes, until this one ends."""
        self.capacity = size
        self.leave_room(size)

    def leave_room(self, size):
        """Another program takes all of the GPU but `size` bytes, or as much as is free."""
        gpu, self._room = self.driver.gpu, min(size, self.capacity)
        self.journal(f"another program leaves {self._room} bytes")
        ours = max(gpu.hip_own + self._allocated_at_start + self._room, gpu.held)
        self.driver.occupy(compute=max(gpu.total - ours, 0))

    def start_second_process(self):
        """It asks for all that ortrocm has no right to hold."""
        gpu = self.driver.gpu
        whole = min(self._room, gpu.total - gpu.hip_own - self._allocated_at_start)
        size = room.left_for_others(whole, self.footprints.values()) - gpu.hip_cached
        if size > 0:
            self.journal(f"a second process wants {size} bytes")
            command = [sys.executable, "-m", "tests.differential.second_process", str(size)]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, (
                f"a second process did not get {size} bytes of {whole}, while ortrocm held "
                f"{self.held}:\n{result.stderr}"
            )

    def refuse(self, number, in_a_row):
        self.journal(f"allocation {number} from now is refused, {in_a_row} in a row")
        self._refusal = number, in_a_row

    def refuse_none(self):
        self.journal("no allocation is refused")
        self._refusal = 0, 1

    def change_file(self, name, how, of_weights):
        lost = self.ours("change_file", name, how, of_weights)
        assert not isinstance(lost, Error), lost
        self.footprints[name].lost_file = lost or self.footprints[name].lost_file

    def ours(self, step, *arguments, taker=None):
        """Takes a step on ortrocm alone. The driver refuses allocations only meanwhile.

        With a `taker`, the caller holds a lock that this kind of Python wants.
        """
        if taker:
            step, arguments = "with_a_lock_held", (taker, step, *arguments)
        self.journal(f"{step}{arguments}")
        driver, before = self.driver, self._refusal
        driver.failing_allocation, driver.failures_in_a_row = before
        result = outcome(getattr(self._program, step), *arguments)
        self._refusal = after = driver.failing_allocation, driver.failures_in_a_row
        driver.failing_allocation = 0
        self._refusals_to_blame = before[1] - after[1] + bool(before[0] and not after[0])
        self._stopped.clear()
        assert not driver.bad_frees, "memory was freed twice"
        assert not driver.host_spills, "a library took host memory in place of the GPU's"
        return result

    def both(self, step, name, *arguments, size=0, taker=None):
        """Returns what both gave, or None where ortrocm had a right to fail."""
        loaded, ready_for = self._loaded(), self._ready_for.pop(name, None)
        result = self.ours(step, name, *arguments, taker=taker)
        if name in loaded and not self._may_run_short(name, size):
            # MIGraphX reads external weights again for each new shape.
            rereads = AMD == MIGRAPHX and self.footprints[name].kind in ("external", "two_inputs")
            if not rereads or (step in _PLAIN_RUNS and ready_for == size):
                assert not says_why_it_cannot_come_back(result, self.footprints[name]), (
                    f"a reload that nothing called for: {result.text}"
                )
        if self.excused(result, name, size):
            return None
        self.same(result, self.stock(step, name, *arguments))
        if step in _PLAIN_RUNS:
            self._ready_for[name] = size
            self._check_that_models_stay(loaded, name, size)
        return [result]

    def excused(self, result, name, size, beside=None):
        """Whether this is a shortage, or a reload that is impossible. Each needs its cause.

        `beside` are the sessions and sizes of the runs in other threads.
        """
        footprint, short = self.footprints[name], self._may_run_short(name, size, beside or ())
        if beside:
            self._ready_for.pop(name, None)
        if short:
            self._may_need_reload.add(name)
        if is_shortage(result):
            # One refusal stops all runs on that model, and none is repeated without a reload.
            is_final = bool(beside) and says_why_it_cannot_come_back(result, footprint)
            overlapped = is_final and name in self._stopped
            self._stopped.update([name] * is_final)
            if not (overlapped or self._lacks_room(name, size, beside or ())):
                assert self._refusals_to_blame, f"out of memory, with room to spare: {result.text}"
                self._refusals_to_blame -= 1
            return True
        if not says_why_it_cannot_come_back(result, footprint):
            return False
        # A file may be lost while its model is unloaded, but a random model is never unloaded.
        assert footprint.kind not in RANDOM_KINDS or name in self._may_need_reload, (
            f"a reload that nothing called for: {result.text}"
        )
        return True

    def judge_chore(self, chore, name, result):
        """Trimming, unloading and closing succeed, unless the model could not come back."""
        if not (chore == "unload" and says_why_it_cannot_come_back(result, self.footprints[name])):
            self.same(result, None)

    def need(self, name, size, beside=(), *, for_all=False):
        runs = [(name, size), *((other, n) for other, n in beside if other != name)]
        footprints = [(self.footprints[other], n) for other, n in runs]
        return room.need(self.footprints.values(), footprints, for_all=for_all)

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
        self._program.drop_all()
        # An allocator may keep the blocks of values that outlived their session until it is next
        # asked to give memory back.
        self._program.create("last", "matmul", {})
        self._program.close("last")
        self._program.drop_all()
        # A timer may be unloading a session just now. CPU time stands still while both threads
        # wait for their turn on a busy machine.
        deadline = time.thread_time() + 5
        while self.held > 0 and time.thread_time() < deadline:
            gc.collect()
        return self.held

    def add_session(self, name, footprint, unload_after=None, taker=None):
        """Returns whether there was room for it."""
        self.footprints[name] = footprint
        if unload_after is not None:
            self._on_timers.add(name)
        keywords = {"memory_limit": footprint.limit, "unload_after": unload_after}
        result = self.ours("create", name, footprint.kind, keywords, taker=taker)
        if self.excused(result, name, 0):
            del self.footprints[name]
            return False
        self.same(result, self.stock("create", name, footprint.kind, {}))
        return True

    def _lacks_room(self, name, size, beside=()):
        full = self.need(name, size, beside) > self._room
        return full or self.footprints[name].may_pass_limit(size)

    def _may_run_short(self, name, size, beside=()):
        return bool(self._refusals_to_blame) or self._lacks_room(name, size, beside)

    def _loaded(self):
        """The sessions that are loaded, and have no timer that could change that."""
        sessions = self._program.sessions
        return {name for name in sessions.keys() - self._on_timers if sessions[name].loaded}

    def _check_that_models_stay(self, loaded, name, size):
        """No model is evicted for a run that fits beside all of them."""
        if not self._refusals_to_blame and self.need(name, size, for_all=True) <= self._room:
            evicted = loaded - self._loaded() - {name}
            assert not evicted, f"evicted with room to spare: {sorted(evicted)}"
