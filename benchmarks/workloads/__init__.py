"""The memory benchmarks' workloads. Each function draws one from a `random.Random`."""

import collections
import functools
from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import networks
from tests.models import blank_rows, chain, minilm, tokens


@dataclass
class Workload:
    models: list
    threads: list  # for each, a function that takes a session of each model, and makes its runs


def _feeding(model, *feeds_of_each_thread):
    def play(feeds, session):
        for feed in feeds:
            session.run(None, feed)

    return Workload([model], [functools.partial(play, feeds) for feeds in feeds_of_each_thread])


def _text(draw):
    return tokens(draw.randint(1, 32), draw.randint(8, 512))


def _images(draw):
    height, width = (16 * draw.randint(8, 40) for _ in range(2))
    return {"x": np.zeros((draw.randint(1, 8), 3, height, width), np.float32)}


def minilm_random(draw):
    return _feeding(minilm(), [_text(draw) for _ in range(200)])


def minilm_growing(draw):
    return _feeding(minilm(), [tokens(32, n) for n in sorted(draw.sample(range(8, 513), 32))])


def resnet(draw):
    return _feeding(networks.resnet50(), [_images(draw) for _ in range(200)])


def unet(draw):
    return _feeding(networks.unet(), [_images(draw) for _ in range(200)])


def matmuls_growing(draw):
    batches = sorted(draw.sample(range(1, 20_001), 500))
    return _feeding(chain(2048, 10), [blank_rows(batch, 2048) for batch in batches])


def four_models(draw):
    turns = [
        (_text(draw), _images(draw), _images(draw), blank_rows(draw.randint(1, 20_000), 2048))
        for _ in range(50)
    ]

    def play(*sessions):
        for feeds in turns:
            for session, feed in zip(sessions, feeds, strict=True):
                session.run(None, feed)

    return Workload([minilm(), networks.resnet50(), networks.unet(), chain(2048, 10)], [play])


def four_threads(draw):
    return _feeding(minilm(), *([_text(draw) for _ in range(50)] for _ in range(4)))


def _run_bound(session, feed):
    """Returns the outputs, on the GPU."""
    binding = session.io_binding()
    for name, value in feed.items():
        bind = binding.bind_cpu_input if type(value) is np.ndarray else binding.bind_ortvalue_input
        bind(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    session.run_with_iobinding(binding)
    binding.clear_binding_inputs()  # the outputs keep the binding alive
    return binding.get_outputs()


def _decoding(lengths, run=lambda session, feed: session.run(None, feed), batch=4):
    """`lengths` has the tokens of each prompt and its answer."""
    empty = np.zeros((batch, networks.HEADS, 0, networks.HEAD_WIDTH), np.float32)
    names = [f"past_{name}" for name in networks.CACHES]

    def play(session):
        for prompt, answer in lengths:
            caches = [empty] * len(names)
            for new in (prompt, *[1] * answer):
                ids = np.ones((batch, new), np.int64)
                caches = run(session, dict(zip(names, caches, strict=True), ids=ids))[1:]

    return Workload([networks.decoder()], [play])


def _dialogue(draw):
    return [(draw.randint(16, 384), draw.randint(16, 128)) for _ in range(8)]


def long_answer(draw):
    return _decoding([(draw.randint(8, 32), 480)])


def eight_answers(draw):
    return _decoding(_dialogue(draw))


def eight_answers_bound(draw):
    return _decoding(_dialogue(draw), _run_bound)


def kept_outputs(draw):
    feeds = [_text(draw) for _ in range(200)]

    def play(session):
        collections.deque((_run_bound(session, feed) for feed in feeds), maxlen=32)

    return Workload([minilm()], [play])


def value_dependent(draw):
    shapes = [np.array([draw.randint(1, 100_000), 256]) for _ in range(200)]
    return _feeding(networks.expander(), [{**blank_rows(1, 256), "shape": s} for s in shapes])


def _one_row_through(widths):
    return _feeding(networks.stack(widths), [blank_rows(1, widths[0])])


def equal_weights(draw):
    """Each is a little over half of a 2 MiB page, which is the worst size for HIP."""
    return _one_row_through([draw.randint(520, 560)] * 97)


def mixed_weights(draw):
    return _one_row_through([draw.randint(64, 1024) for _ in range(97)])
