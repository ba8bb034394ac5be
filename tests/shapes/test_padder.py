"""Which programs serve a stream of feeds, with the CPU provider in MIGraphX's place."""

import itertools
import operator
import random
import time

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from ortrocm.shapes.choice import MOST_PROGRAMS, Choice, Prices, Scale
from ortrocm.shapes.chunks import PaddingFailed
from ortrocm.shapes.padder import Padder
from ortrocm.shapes.proof import prove
from tests.shapes.support import FLOAT, WIDTH, Net, agree, built, on_cpu, random_feed

PRICES = Prices(compile=30, load=1)
ENCODER = built(lambda n: [n.attention(n.placed()), n.mean_of_live(n.attention())])


class Backend:
    """Notes the shape of x in each run."""

    padded_runs = 0

    def __init__(self, model=ENCODER):
        self.session, self.ran, self.proofs, self.fails = on_cpu(model), [], 0, lambda shape: False
        self.padder = Padder(lambda: self._prove(model))

    def count_padded_run(self):
        self.padded_runs += 1

    def _prove(self, model):
        self.proofs += 1
        return prove(model)

    def is_loaded(self, shapes):
        return shapes["x"][:2] in self.ran

    def prices(self):
        return PRICES

    def run_exact(self, names, feed, options):
        self.ran.append(np.shape(feed["x"])[:2])
        return self.session.run(names, feed, options)

    def run_chunk(self, chunk, options):
        feed = chunk.padded()
        if self.fails(feed["x"].shape[:2]):
            raise PaddingFailed("it does not fit")
        return chunk.cut(self.run_exact(chunk.output_names, feed, options))

    def shapes_run_for(self, feed, names=None):
        feed = random_feed(np.random.default_rng(0), *feed) if isinstance(feed, tuple) else feed
        before = len(self.ran)
        assert agree(self.session.run(names, feed), self.padder.run(self, names, feed, None))
        return self.ran[before:]


def feed_of(batch, length):
    return random_feed(np.random.default_rng(1), batch, length)


def test_a_shape_that_never_changes_is_never_padded_and_needs_no_proof():
    backend = Backend()

    assert [backend.shapes_run_for((3, 5)) for _ in range(3)] == [[(3, 5)]] * 3
    assert (backend.proofs, backend.padded_runs) == (0, 0)


def test_a_compiles_time_is_not_taken_for_that_of_a_run(monkeypatch):
    backend = Backend()
    # Each new program takes 30 s, as its compile and its check would.
    monkeypatch.setattr(time, "perf_counter", lambda: 30.0 * len(set(backend.ran)))

    for feed in ((2, 5), (2, 6), (16, 6)):
        backend.shapes_run_for(feed)

    assert len(set(backend.ran)) == 2


def test_later_feeds_use_the_first_program_or_one_from_the_ladder():
    backend = Backend()
    backend.shapes_run_for((3, 5))

    assert backend.shapes_run_for((2, 4)) == [(3, 5)]
    assert backend.shapes_run_for((7, 5)) == [(3, 5)] * 3
    assert backend.shapes_run_for((9, 6)) == [(2, 128)] * 5
    assert backend.shapes_run_for((2, 129)) == [(1, 512)] * 2
    assert backend.shapes_run_for((3, 5)) == [(3, 5)]
    assert (backend.proofs, backend.padded_runs) == (1, 4)


def test_a_first_feed_that_fails_is_not_the_first_shape():
    backend = Backend()
    with pytest.raises(InvalidArgument):
        backend.padder.run(backend, None, {**feed_of(1, 1), "other": np.ones(1)}, None)

    assert backend.shapes_run_for((3, 5)) == [(3, 5)]
    assert backend.proofs == 0


@pytest.mark.parametrize("shape", [(1, 2), (7, 3)])
def test_inputs_are_untouched_and_outputs_are_arrays_of_their_own(shape):
    backend, feed = Backend(), feed_of(*shape)
    backend.shapes_run_for((3, 5))
    feed["x"] = np.asfortranarray(feed["x"])
    for value in feed.values():
        value.flags.writeable = False
    given = dict(feed)

    outputs = backend.padder.run(backend, None, feed, None)

    assert type(outputs) is list
    assert agree(backend.session.run(None, feed), outputs)
    assert all(a.flags.c_contiguous and a.flags.writeable and a.flags.owndata for a in outputs)
    assert all(feed[name] is given[name] for name in given)


def test_outputs_come_in_the_order_asked_for():
    backend = Backend()
    first, second = (output.name for output in backend.session.get_outputs())
    backend.shapes_run_for((3, 5))

    for names in ([second], [second, first], (first,), []):
        assert backend.shapes_run_for((4, 2), names) == [(3, 5)] * 2


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (None, {"mask": np.ones((2, 3), np.int64)}),
        (None, {"mask": np.ones((2, 4), np.int32)}),
        (None, {"x": np.ones((2, 4, WIDTH + 1), np.float32)}),
        (None, {"x": np.ones((2, 4), np.float32)}),
        (None, {"other": np.ones(1)}),
        (["no such output"], {}),
    ],
)
def test_a_bad_feed_goes_on_as_it_is(names, change):
    backend = Backend()
    backend.shapes_run_for((3, 5))

    with pytest.raises((InvalidArgument, Fail)):
        backend.padder.run(backend, names, {**feed_of(2, 4), **change}, None)
    assert backend.ran[1:] == [(2, 4)]


def test_empty_feeds_and_lists_go_on_as_they_are():
    backend = Backend(built(lambda n: n.Relu("x")))
    backend.shapes_run_for((3, 5))

    assert backend.shapes_run_for((0, 4)) == [(0, 4)]
    assert backend.shapes_run_for({k: v.tolist() for k, v in feed_of(2, 4).items()}) == [(2, 4)]


def test_a_feed_that_overrides_an_initializer_is_not_padded():
    net = Net()
    low = net.constant(-1e9)
    net.inputs[low] = (FLOAT, [])
    backend = Backend(net.model(net.attention("x", net.key_bias(low))))
    backend.shapes_run_for((3, 5))

    assert backend.shapes_run_for((2, 4)) == [(3, 5)]
    assert backend.shapes_run_for({**feed_of(2, 4), low: np.array(-1, np.float32)}) == [(2, 4)]


def test_a_feed_that_is_padded_on_the_left_keeps_its_length():
    backend, feed = Backend(), feed_of(2, 4)
    backend.shapes_run_for((3, 5))
    feed["mask"][1, 0] = 0

    assert backend.shapes_run_for(feed) == [(2, 4)]
    assert backend.shapes_run_for({name: value[1:] for name, value in feed.items()}) == [(2, 4)]


def test_a_table_bounds_the_ladder_and_a_longer_feed_gets_its_own_error():
    backend = Backend(built(lambda n: n.Add("x", n.Gather(n.noise(20, WIDTH), n.positions()))))
    backend.shapes_run_for((1, 5))

    assert backend.shapes_run_for((1, 6)) == [(1, 20)]
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        backend.padder.run(backend, None, feed_of(1, 21), None)
    assert backend.ran[-1] == (1, 21)


def test_a_size_that_fails_is_repeated_exactly_and_not_used_again():
    backend, tried = Backend(), []
    backend.shapes_run_for((1, 5))
    backend.fails = lambda shape: tried.append(shape) or shape[1] > 100

    assert backend.shapes_run_for((1, 9)) == [(1, 9)]
    assert backend.shapes_run_for((1, 10)) == [(1, 12)]
    assert backend.shapes_run_for((1, 129)) == [(1, 129)]
    assert tried == [(1, 128), (1, 12)]


def test_a_feed_that_fails_exactly_too_does_not_condemn_the_program():
    net = Net()
    backend = Backend(net.model(net.Add("x", net.Gather(net.noise(2, WIDTH), "mask"))))
    backend.shapes_run_for((3, 5))
    backend.fails = lambda shape: True
    with pytest.raises(InvalidArgument):
        backend.padder.run(backend, None, {**feed_of(2, 4), "mask": np.full((2, 4), 9)}, None)
    backend.fails = lambda shape: False

    assert backend.shapes_run_for((2, 4)) == [(3, 5)]


def test_a_nan_from_the_padding_is_repeated_exactly():
    backend = Backend(built(lambda n: n.mean_of_live(n.Div("x", n.live()))))
    backend.shapes_run_for((3, 5))
    feed = {**feed_of(3, 4), "mask": np.ones((3, 4), np.int64)}

    assert backend.shapes_run_for(feed) == [(3, 5), (3, 4)]
    assert backend.padded_runs == 0


def test_an_output_of_another_shape_than_proved_is_not_cut():
    backend = Backend(built(lambda n: n.Relu("x")))
    backend.shapes_run_for((3, 5))
    backend.run_chunk = lambda chunk, options: chunk.cut([np.ones((3, 5, WIDTH + 1))])

    assert backend.shapes_run_for((2, 4)) == [(2, 4)]


def test_each_size_of_an_axis_that_is_refused_has_programs_of_its_own():
    backend = Backend(built(lambda n: n.ReduceMean("x", axes=[1])))

    ran = [backend.shapes_run_for(shape) for shape in ((3, 5), (2, 6), (2, 5), (3, 6))]

    assert ran == [[(3, 5)], [(2, 6)], [(3, 5)], [(2, 6)] * 2]


def test_the_covers_for_some_shapes_are_all_that_any_order_of_them_asks_for():
    given = [(1, 200), (3, 5), (1, 9), (9, 20)]
    as_shapes = [{"x": (*shape, WIDTH), "mask": shape} for shape in given]
    covers = {shapes["mask"] for shapes in Backend().padder.covers_for(as_shapes)}

    asked = set()
    for order in itertools.permutations(given):
        backend = Backend()
        asked.update(*map(backend.shapes_run_for, order))

    assert asked - set(given) == covers


ROWS, TOKENS = Scale(np.inf, is_batch=True, splits=True), Scale(512, is_batch=False, splits=False)


def replay(choice, stream, prices=PRICES, is_loaded=None, rate=1e-5):
    """The program for each feed. A unit of work takes `rate` seconds."""
    chosen = []
    known = set()
    for sizes in stream:
        program = choice.choose(sizes, is_loaded or known.__contains__, prices)
        choice.note_run(program, rate * program[0] * program[1])
        chosen.append(program)
        known.add(program)
    return chosen


def test_a_tighter_program_is_compiled_once_it_would_have_saved_a_compile():
    chosen = replay(Choice([ROWS, TOKENS]), [(8, 500)] + [(8, 100)] * 2000)

    saved_by_each = 8 * 400 * 1e-5
    assert chosen.index((8, 100)) == pytest.approx(PRICES.compile / saved_by_each, rel=0.1)
    assert set(chosen) == {(8, 500), (8, 100)}


def test_a_batch_that_would_take_too_many_chunks_earns_its_program_at_once():
    assert replay(Choice([ROWS, TOKENS]), [(1, 9), (10**6, 9)])[1] == (10**6, 9)


def test_a_loaded_program_beats_a_tighter_one_until_that_has_cost_a_load():
    choice = Choice([ROWS, TOKENS])
    for program in ((8, 128), (8, 512)) * 2:  # The first runs are not timed.
        choice.note_run(program, 1e-5 * program[0] * program[1])

    chosen = replay(choice, [(8, 100)] * 40, is_loaded=lambda program: program == (8, 512))

    assert chosen.index((8, 128)) == int(PRICES.load / (8 * 384 * 1e-5))


def test_a_program_that_is_still_being_compiled_is_not_waited_for_if_another_will_do():
    choice = Choice([ROWS, TOKENS])
    replay(choice, [(8, 512)] * 2)
    loaded = lambda program: program == (8, 512)  # noqa: E731

    chosen = [choice.choose((8, 16), loaded, PRICES) for _ in range(3000)]

    assert chosen.count((8, 16)) == 1


@pytest.mark.parametrize(
    "scales",
    [
        (ROWS, TOKENS),
        (ROWS, TOKENS._replace(limit=np.inf)),
        (ROWS._replace(splits=False), TOKENS),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_no_stream_gets_more_than_eight_programs(scales, seed):
    """Compiles cost next to nothing here, and the feeds grow only after much was earned."""
    draw, longest = random.Random(seed).randint, min(scales[1].limit, 32768)
    stream = [(draw(1, 8), draw(1, 100)) for _ in range(300)]
    stream += [(draw(1, 1 + n * 2), draw(1, 1 + n * (longest - 1) // 1000)) for n in range(1000)]

    chosen = replay(Choice(scales), stream, Prices(compile=0.05, load=0.01))

    assert 4 < len(set(chosen)) <= MOST_PROGRAMS
    assert all(program[1] >= sizes[1] for program, sizes in zip(chosen, stream, strict=True))
    assert scales[0].splits or all(p[0] >= s[0] for p, s in zip(chosen, stream, strict=True))


@pytest.mark.parametrize(("rows_split", "lengths"), [(False, 1), (True, 2), (False, 2)])
def test_axes_that_climb_their_ladders_in_any_order_get_eight_programs(rows_split, lengths):
    scales = [ROWS._replace(splits=rows_split), *[TOKENS._replace(limit=np.inf)] * lengths]
    ladders = [(8, 32, 128, 512, 2048), *[(128, 512, 2048, 8192, 32768)] * lengths]
    for seed in range(50):
        rungs, order = [0] * len(scales), list(range(len(scales))) * 4
        random.Random(seed).shuffle(order)
        stream = [(1,) * len(scales), tuple(ladder[0] for ladder in ladders)]
        for axis in order:
            rungs[axis] += 1
            stream.append(tuple(map(operator.getitem, ladders, rungs)))

        chosen = replay(Choice(scales), stream, Prices(np.inf, 0))

        assert len(set(chosen)) <= MOST_PROGRAMS
        for program, sizes in zip(chosen, stream, strict=True):
            assert all(map(operator.ge, program[rows_split:], sizes[rows_split:]))
        if not rows_split and lengths == 1:  # No rung is passed over until places run short.
            assert chosen[:5] == stream[:5]


def test_a_rung_that_was_passed_over_is_compiled_once_many_feeds_have_missed_it():
    stream = [(25, 79), (9, 300), *[(16, 100)] * 200]

    chosen = replay(Choice([ROWS, TOKENS]), stream, rate=2e-6)

    assert list(dict.fromkeys(chosen)) == [(25, 79), (1, 512), (2, 128)]
    assert 8 < chosen.index((2, 128)) < 50
    assert set(chosen[50:]) == {(2, 128)}


@pytest.mark.parametrize("start", [[(8, 512)], [(1, 9), (2, 100)], [(16, 110), (9, 300)]])
def test_no_rung_is_compiled_for_feeds_that_are_served_well_or_never_needed_the_ladder(start):
    rest = [(1, 100) if start[0][0] == 1 else (16, 100)] * 200

    assert len(set(replay(Choice([ROWS, TOKENS]), start + rest, rate=2e-6))) == len(start)
