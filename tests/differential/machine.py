"""The random programs: which steps there are, and when each can be taken."""

import itertools
import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.differential import models
from tests.differential.comparison import is_closed
from tests.differential.program import MISTAKES
from tests.differential.room import Footprint, handle_count
from tests.simulator.hosts import MIB
from tests.support import AMD, CPU

# The ways in which memory can run short. A search may leave some out.
HAZARDS = ("limit", "neighbour", "refusal")
MOST_SESSIONS = 3

kinds = st.sampled_from(models.KINDS)
limits = (
    st.none() | st.integers(2, 24) | st.integers(2, 120)
)  # in MiB, on top of one thread's handles
inputs = st.builds(
    models.Input,
    batch=st.integers(1, models.MOST_BATCH),
    height=st.sampled_from(models.HEIGHTS),
    variant=st.integers(0, models.VARIANTS),
)
picks = st.integers(0, MOST_SESSIONS - 1)
when_open = precondition(lambda self: self.open)


def pick(names, index):
    return list(names)[index % len(names)]


class Programs(RuleBasedStateMachine):
    def __init__(self, comparison, hazards):
        super().__init__()
        self.compare, self.hazards = comparison, hazards
        self.names = (f"s{number}" for number in itertools.count())
        self.open, self.closed = [], []
        self.on_cpu = set()
        self.last_input = {}  # by session
        self.bound = {}  # by session: the size of the input
        self.answered = {}  # by session: the answer that lies in its binding
        self.kept = {}  # by session: the answer in the OrtValue that was taken from its binding

    @initialize(
        kind=kinds, limit=limits, late_streams=st.booleans(), handle=st.sampled_from([0, 32])
    )
    def start(self, kind, limit, late_streams, handle):
        self.compare.set_up_driver(late_streams=late_streams, handle_workspace=handle * MIB)
        self.create(kind, limit)

    @precondition(lambda self: len(self.open) < MOST_SESSIONS)
    @rule(kind=kinds, limit=limits)
    def create(self, kind, limit):
        name = next(self.names)
        footprint = Footprint(kind, handle_count(kind) * self.compare.driver.handle_workspace)
        if limit and "limit" in self.hazards:
            footprint.limit = limit * MIB + footprint.handles
        if self.compare.add_session(name, footprint):
            self.open.append(name)

    @when_open
    @rule(index=picks, xs=st.lists(inputs, min_size=1, max_size=4), as_values=st.booleans())
    def run(self, index, xs, as_values):
        name = pick(self.open, index)
        for x in xs:
            step = "run_with_ort_values" if as_values else "run"
            self.compare.both(step, name, x, size=self.note_input(name, x))

    @precondition(lambda self: self.last_input)
    @rule(index=picks, with_room=st.booleans())
    def run_again(self, index, with_room):
        name = pick(self.last_input, index)
        if with_room:
            self.leave_gpu()
            self.compare.refuse_none()
        self.compare.both("run", name, self.last_input[name], size=self.last_input[name].nbytes)

    @when_open
    @rule(index=picks, x=inputs, mistake=st.sampled_from(sorted(MISTAKES)))
    def run_wrongly(self, index, x, mistake):
        self.compare.both("run_wrongly", pick(self.open, index), x, mistake)

    @when_open
    @rule(index=picks, xs=st.lists(inputs, min_size=1, max_size=3))
    def run_async(self, index, xs):
        name = pick(self.open, index)
        jobs = self.note_jobs([(name, x) for x in xs])
        results = self.compare.ours("run_async", name, xs)
        assert isinstance(results, list), f"run_async raised: {results}"
        for x, result in zip(xs, results, strict=True):
            if not self.compare.excused(result, name, x.nbytes, jobs):
                self.compare.same([result], self.compare.stock("run_async", name, [x]))

    @when_open
    @rule(
        work=st.lists(st.tuples(picks, inputs), min_size=2, max_size=4),
        chore=st.sampled_from([None, "trim", "close"]),
    )
    def run_in_threads(self, work, chore):
        jobs = [(pick(self.open, index), x) for index, x in work]
        sizes, first = self.note_jobs(jobs), jobs[0][0]
        results = self.compare.ours("run_in_threads", jobs, chore and (chore, first))
        if chore:
            self.compare.same(results.pop(), None)
        for (name, x), result in zip(jobs, results, strict=True):
            too_late = chore == "close" and name == first and is_closed(result)
            if not too_late and not self.compare.excused(result, name, x.nbytes, sizes):
                self.compare.same(result, self.compare.stock("run", name, x))
        if chore == "close":
            self.note_closed(first)

    @when_open
    @rule(index=picks, x=inputs, output_on_gpu=st.booleans(), run=st.booleans())
    def bind(self, index, x, output_on_gpu, run):
        name = pick(self.open, index)
        footprint = self.compare.footprints[name]
        footprint.bound = max(footprint.bound, self.note_input(name, x))
        self.bound.pop(name, None)
        self.answered.pop(name, None)
        device = "cuda" if output_on_gpu and name not in self.on_cpu else "cpu"
        if self.compare.both("bind", name, x, device, size=x.nbytes):
            self.bound[name] = x.nbytes
            if run:
                self.run_bound(list(self.bound).index(name))

    @precondition(lambda self: self.bound)
    @rule(index=picks)
    def run_bound(self, index):
        name = pick(self.bound, index)
        self.answered.pop(name, None)
        if answers := self.compare.both("run_bound", name, size=self.bound[name]):
            (self.answered[name],) = answers

    @precondition(lambda self: self.answered)
    @rule(index=picks)
    def keep_output(self, index):
        name = pick(self.answered, index)
        self.compare.same(self.compare.ours("keep_output", name), None)
        footprint = self.compare.footprints[name]
        footprint.kept = 2 * footprint.bound  # the value keeps its binding, and so the input
        self.kept[name] = self.answered[name]
        self.forget_binding(name)

    @precondition(lambda self: self.kept)
    @rule(index=picks, drop=st.booleans())
    def read_kept(self, index, drop):
        name = pick(self.kept, index)
        self.compare.same(self.compare.ours("read_kept", name), self.kept[name])
        if drop:
            self.compare.same(self.compare.ours("drop_value", name), None)
            self.compare.footprints[name].kept = 0
            del self.kept[name]

    @when_open
    @rule(index=picks, providers=st.sampled_from([[AMD, CPU], [AMD], [CPU]]))
    def set_providers(self, index, providers):
        name = pick(self.open, index)
        self.forget_binding(name)  # stock's would point at the native session that is replaced
        if self.compare.both("set_providers", name, providers):
            self.on_cpu = self.on_cpu | {name} if providers == [CPU] else self.on_cpu - {name}

    @when_open
    @rule(index=picks)
    def trim(self, index):
        self.compare.same(self.compare.ours("trim", pick(self.open, index)), None)

    @when_open
    @rule(index=picks)
    def close(self, index):
        name = pick(self.open, index)
        self.compare.same(self.compare.ours("close", name), None)
        self.note_closed(name)

    @precondition(lambda self: self.closed)
    @rule(index=picks, x=inputs, step=st.sampled_from(["run", "run_with_ort_values"]))
    def run_closed(self, index, x, step):
        result = self.compare.ours(step, pick(self.closed, index), x)
        assert is_closed(result), f"a closed session gave {result}"

    @when_open
    @rule(index=picks, session_too=st.booleans())
    def drop_reference(self, index, session_too):
        name = pick(self.open, index)
        if session_too:
            self.compare.both("drop_session", name)
            self.open.remove(name)
            self.note_gone(name)
        self.forget_binding(name)

    @precondition(lambda self: "neighbour" in self.hazards)
    @rule(mebibytes=st.integers(0, 48) | st.integers(0, 500))
    def fill_gpu(self, mebibytes):
        self.compare.leave_room(mebibytes * MIB)

    @precondition(lambda self: self.compare.driver.gpu.other_compute)
    @rule()
    def leave_gpu(self):
        self.compare.leave_room(self.compare.driver.gpu.total)

    @precondition(lambda self: "refusal" in self.hazards)
    @rule(number=st.integers(1, 3) | st.integers(1, 12), in_a_row=st.sampled_from([1, 2, 3, 30]))
    def refuse_allocation(self, number, in_a_row):
        self.compare.refuse(number, in_a_row)

    @invariant()
    def limits_hold(self):
        self.compare.check_limits()

    def teardown(self):
        leaked = self.compare.finish()
        if not sys.exc_info()[1]:  # a failed step's traceback may hold a session
            assert leaked <= 0, f"a leak: {leaked} bytes stay on the GPU"

    def note_input(self, name, x):
        self.last_input[name] = x
        footprint = self.compare.footprints[name]
        footprint.largest = max(footprint.largest, x.nbytes)
        return x.nbytes

    def note_jobs(self, jobs):
        names = [name for name, _ in jobs]
        for name in names:
            footprint = self.compare.footprints[name]
            footprint.threads = max(footprint.threads, names.count(name))
        return [(name, self.note_input(name, x)) for name, x in jobs]

    def note_closed(self, name):
        self.forget_binding(name)
        self.compare.stock("drop_session", name)
        self.open.remove(name)
        self.closed.append(name)
        self.note_gone(name)

    def note_gone(self, name):
        """A kept value may keep its whole session alive, as it does on stock."""
        self.last_input.pop(name, None)
        if name not in self.kept:
            self.compare.footprints[name].threads = self.compare.footprints[name].largest = 0

    def forget_binding(self, name):
        if self.compare.footprints[name].bound:
            self.compare.both("drop_binding", name)
        self.bound.pop(name, None)
        self.answered.pop(name, None)
        self.compare.footprints[name].bound = 0
