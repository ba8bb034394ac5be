"""The random programs: which steps there are, and when each can be taken."""

import itertools
import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.differential import models
from tests.differential.comparison import is_closed
from tests.differential.files import CHANGES
from tests.differential.locks import TAKERS
from tests.differential.program import MISTAKES
from tests.differential.room import Footprint, handle_count
from tests.simulator.hosts import MIB
from tests.support import AMD, CPU

# What makes memory run short: a session's limit, another program, a refusal by the driver, and
# BLAS handles that take workspaces.
SHORTAGES = ("limit", "neighbour", "refusal", "handles")
# The others are files that change, random operators, Python that takes the caller's lock, a GPU
# with just enough room, and a second process. A search may leave any out.
HAZARDS = (*SHORTAGES, "files", "random", "locks", "full", "process")
MOST_SESSIONS = 3
WEIGHTED_STEPS = []

kinds = st.runner().flatmap(lambda programs: st.sampled_from(programs.kinds))
# In MiB, on top of one thread's handles.
limits = st.none() | st.integers(2, 24) | st.integers(2, 120)
inputs = st.builds(
    models.Input,
    batch=st.integers(1, models.MOST_BATCH),
    height=st.sampled_from(models.HEIGHTS),
    variant=st.integers(0, models.VARIANTS),
)
picks = st.integers(0, MOST_SESSIONS - 1)
# The number of the allocation that the driver refuses, and how many in a row.
refusals = st.tuples(st.integers(1, 3) | st.integers(1, 12), st.sampled_from([1, 2, 3, 30]))
takers = st.sampled_from(sorted(TAKERS))
now_and_then = st.sampled_from([False, False, False, True])


def pick(names, index):
    return list(names)[index % len(names)]


def step(weight, among=None, hazard=None, **arguments):
    """Makes a method a step, with strategies for its arguments.

    `among` names the attribute from which it is given a session. With none there, it does nothing.
    A step with a `hazard` is taken only in the searches that have it.
    """

    def register(method):
        kind = st.tuples(st.just(method.__name__), st.just(among), st.fixed_dictionaries(arguments))
        WEIGHTED_STEPS.extend([(hazard, kind)] * weight)
        return method

    return register


class Programs(RuleBasedStateMachine):
    def __init__(self, comparison, hazards):
        super().__init__()
        self.compare, self.hazards = comparison, hazards
        self.steps = [kind for hazard, kind in WEIGHTED_STEPS if hazard in (None, *hazards)]
        self.kinds = [*models.KINDS]
        self.kinds += models.FILE_KINDS if "files" in hazards else ()
        self.kinds += models.RANDOM_KINDS if "random" in hazards else ()
        self.names = (f"s{number}" for number in itertools.count())
        self.open, self.closed = [], []
        self.on_cpu, self.files_changed = set(), set()
        self.last_input = {}  # by session
        self.bound = {}  # by session: the size of the input
        self.answered = {}  # by session: the answer that lies in its binding
        self.kept = {}  # by session: the answer in the OrtValue that was taken from its binding

    @initialize(
        kind=kinds,
        limit=limits,
        late_streams=st.booleans(),
        handle=st.sampled_from([0, 32]),
        capacity=st.sampled_from([None, 1024, 512]),
    )
    def start(self, kind, limit, late_streams, handle, capacity=None):
        workspace = handle * MIB if "handles" in self.hazards else 0
        self.compare.set_up_driver(late_streams=late_streams, handle_workspace=workspace)
        if capacity and "process" in self.hazards:
            self.compare.shrink_gpu(capacity * MIB)
        self.create(kind, limit)

    @property
    def from_files(self):
        """The CPU provider maps external weights, so there stock too would answer with new ones."""
        on_gpu = (name for name in self.open if name not in self.on_cpu)
        return [name for name in on_gpu if self.compare.footprints[name].kind in models.FILE_KINDS]

    @step(2, kind=kinds, limit=limits, unload_after=st.sampled_from([None, None, 0, 0.003]))
    @step(1, hazard="locks", kind=kinds, limit=limits, taker=takers)
    def create(self, kind, limit, unload_after=None, taker=None):
        if len(self.open) == MOST_SESSIONS:
            return
        name, self.last_created = next(self.names), (kind, limit)
        footprint = Footprint(kind, handle_count(kind) * self.compare.driver.handle_workspace)
        if limit and "limit" in self.hazards:
            footprint.limit = limit * MIB + footprint.handles
        if self.compare.add_session(name, footprint, unload_after, taker):
            self.open.append(name)

    @step(8, "open", xs=st.lists(inputs, min_size=1, max_size=4), as_values=st.booleans())
    def run(self, name, xs, as_values=False):
        for x in xs:
            call = "run_with_ort_values" if as_values else "run"
            self.compare.both(call, name, x, size=self.note_input(name, x))

    @step(1, "open", count=st.integers(2, 9))
    def run_shapes_in_turn(self, name, count):
        """MIGraphX's program for a shape is kept once that shape has come back."""
        self.run(name, 2 * [models.Input(batch + 1, 1) for batch in range(count)])

    @step(3, "open", "locks", x=inputs, taker=takers)
    def run_with_a_lock_held(self, name, x, taker):
        self.compare.both("run", name, x, size=self.note_input(name, x), taker=taker)

    @step(3, "open", "full", x=inputs, spare=st.integers(0, 16), for_all=st.booleans())
    def run_with_little_room(self, name, x, spare, for_all=False):
        """Leaves `spare` MiB more than the run needs, with or without the idle models."""
        size = self.note_input(name, x)
        self.compare.leave_room(self.compare.need(name, size, for_all=for_all) + spare * MIB)
        self.run(name, [x])

    @step(4, "last_input", with_room=st.booleans())
    def run_again(self, name, with_room):
        if with_room:
            self.leave_gpu()
            self.compare.refuse_none()
        self.compare.both("run", name, self.last_input[name], size=self.last_input[name].nbytes)

    @step(2, "open", x=inputs, mistake=st.sampled_from(sorted(MISTAKES)))
    def run_wrongly(self, name, x, mistake):
        size = self.note_input(name, x) if self.reaches_provider(name, mistake) else 0
        self.compare.both("run_wrongly", name, x, mistake, size=size)

    @step(2, "open", xs=st.lists(inputs, min_size=1, max_size=3))
    def run_async(self, name, xs):
        xs = [x for _, x in self.in_a_known_order([(name, x) for x in xs])]
        jobs = self.note_jobs([(name, x) for x in xs])
        results = self.compare.ours("run_async", name, xs)
        assert isinstance(results, list), f"run_async raised: {results}"
        for x, result in zip(xs, results, strict=True):
            if not self.compare.excused(result, name, x.nbytes, jobs):
                self.compare.same([result], self.compare.stock("run_async", name, [x]))

    @step(
        3,
        "open",
        work=st.lists(st.tuples(picks, inputs), min_size=2, max_size=4),
        chore=st.sampled_from([None, "trim", "unload", "close"]),
    )
    def run_in_threads(self, first, work, chore):
        jobs = self.in_a_known_order([(pick(self.open, index), x) for index, x in work])
        sizes = self.note_jobs(jobs)
        results = self.compare.ours("run_in_threads", jobs, chore and (chore, first))
        if chore:
            self.compare.judge_chore(chore, first, results.pop())
        for (name, x), result in zip(jobs, results, strict=True):
            too_late = chore == "close" and name == first and is_closed(result)
            if not too_late and not self.compare.excused(result, name, x.nbytes, sizes):
                self.compare.same(result, self.compare.stock("run", name, x))
        if chore == "close":
            self.note_closed(first)

    @step(4, "open", x=inputs, output_on_gpu=st.booleans(), run=st.booleans())
    def bind(self, name, x, output_on_gpu, run):
        footprint = self.compare.footprints[name]
        footprint.bound = max(footprint.bound, self.note_input(name, x))
        self.bound.pop(name, None)
        self.answered.pop(name, None)
        device = "cuda" if output_on_gpu and name not in self.on_cpu else "cpu"
        if self.compare.both("bind", name, x, device, size=x.nbytes):
            self.bound[name] = x.nbytes
            if run:
                self.run_bound(name)

    @step(3, "bound")
    def run_bound(self, name):
        self.answered.pop(name, None)
        if answers := self.compare.both("run_bound", name, size=self.bound[name]):
            (self.answered[name],) = answers

    @step(2, "answered")
    def keep_output(self, name):
        self.compare.same(self.compare.ours("keep_output", name), None)
        footprint = self.compare.footprints[name]
        footprint.kept = 2 * footprint.bound  # the value keeps its binding, and so the input
        self.kept[name] = self.answered[name]
        self.forget_binding(name)

    @step(2, "kept", drop=st.booleans())
    def read_kept(self, name, drop):
        self.compare.same(self.compare.ours("read_kept", name), self.kept[name])
        if drop:
            self.compare.same(self.compare.ours("drop_value", name), None)
            self.compare.footprints[name].kept = 0
            del self.kept[name]

    @step(1, "open", providers=st.sampled_from([[AMD, CPU], [AMD], [CPU]]))
    def set_providers(self, name, providers):
        if name in self.files_changed:  # Stock would load the new files, and its own are old.
            return
        self.forget_binding(name)  # stock's would point at the native session that is replaced
        if self.compare.both("set_providers", name, providers):
            self.on_cpu = self.on_cpu | {name} if providers == [CPU] else self.on_cpu - {name}

    @step(1, "open")
    def trim(self, name):
        self.compare.same(self.compare.ours("trim", name), None)

    @step(2, "open")
    def unload(self, name):
        self.compare.judge_chore("unload", name, self.compare.ours("unload", name))

    @step(
        4,
        "from_files",
        "files",
        changes=st.lists(st.sampled_from(CHANGES), min_size=1, max_size=2),
        of_weights=st.sampled_from([True, True, False]),
    )
    def change_files(self, name, changes, of_weights):
        self.files_changed.add(name)
        for how in changes:
            self.compare.change_file(name, how, of_weights)

    @step(1, "open")
    def close(self, name):
        self.compare.same(self.compare.ours("close", name), None)
        self.note_closed(name)

    @step(1, "closed", x=inputs, call=st.sampled_from(["run", "run_with_ort_values"]))
    def run_closed(self, name, x, call):
        result = self.compare.ours(call, name, x)
        assert is_closed(result), f"a closed session gave {result}"

    @step(1, "open", session_too=st.booleans())
    def drop_reference(self, name, session_too):
        if session_too:
            self.compare.both("drop_session", name)
            self.open.remove(name)
            self.note_gone(name)
        self.forget_binding(name)

    @step(3, hazard="neighbour", mebibytes=st.integers(0, 48) | st.integers(0, 500))
    def fill_gpu(self, mebibytes):
        self.compare.leave_room(mebibytes * MIB)

    @step(1)
    def leave_gpu(self):
        self.compare.leave_room(self.compare.capacity)

    @step(1, hazard="process")
    def start_second_process(self):
        self.leave_gpu()
        self.compare.start_second_process()

    # One rule takes every step. Given many, Hypothesis turns a random part of them off in each
    # program, and few programs then both run a model and leave it short. Nor are there
    # preconditions: they must be repeatable, and which steps find room can depend on timing.
    @rule(
        chosen=st.runner().flatmap(lambda self: st.sampled_from(self.steps)).flatmap(lambda s: s),
        index=picks,
        refuse=now_and_then,
        refusal=refusals,
    )
    def take_step(self, chosen, index, refuse, refusal):
        method, among, arguments = chosen
        if among == "open" and not self.open:
            self.create(*self.last_created)
        if among and not getattr(self, among):
            return
        if refuse and "refusal" in self.hazards:
            self.compare.refuse(*refusal)
        session = [pick(getattr(self, among), index)] if among else []
        getattr(self, method)(*session, **arguments)

    @invariant()
    def limits_hold(self):
        self.compare.check_limits()

    def teardown(self):
        leaked = self.compare.finish()
        if not sys.exc_info()[1]:  # a failed step's traceback may hold a session
            assert leaked <= 0, f"a leak: {leaked} bytes stay on the GPU"

    def reaches_provider(self, name, mistake):
        """ONNX Runtime turns a bad request away at once, unless the model leaves that axis open."""
        kind = self.compare.footprints[name].kind
        return mistake == "width" and kind in models.RANDOM_KINDS

    def in_a_known_order(self, jobs):
        """Leaves one job to a random model, since overlapping runs draw in any order."""
        first_jobs = {name: index for index, (name, _) in reversed(list(enumerate(jobs)))}
        return [
            (name, x)
            for index, (name, x) in enumerate(jobs)
            if index == first_jobs[name]
            or self.compare.footprints[name].kind not in models.RANDOM_KINDS
        ]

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
