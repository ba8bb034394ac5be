"""Make a session, show its plan, and time a model on it."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from ortrocm import settings
from ortrocm.cli import bench_pool, bench_timing
from ortrocm.cli.ending import stdout_to_stderr
from ortrocm.cli.options import add_option_argument, providers_for
from ortrocm.cli.shapes import in_turn, parse_shape
from ortrocm.compiling.cache_key import format_shapes
from ortrocm.compiling.compiler import Compiler
from ortrocm.errors import OrtRocmError, ProviderError
from ortrocm.memory.plan import Plan
from ortrocm.providers.precision import coarsest_precision
from ortrocm.session import session_class
from ortrocm.sizes import MIB, format_size
from ortrocm.text import printable

_MOST_THREADS = 256
_LIMIT_MARGIN = 1.15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="default: a small built-in one")
    add_shape_argument(parser, "an input's shape; name the input again to time another")
    add_option_argument(parser, "a provider option")
    parser.add_argument("--memory-limit", help='such as 6GiB, 50%%, "auto" or "none"')
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help='an index, PCI address or UUID, "auto" or "cpu"')
    where.add_argument("--all-gpus", action="store_true", help="time a SessionPool instead")
    parser.add_argument(
        "--threads", type=_threads, default=1, metavar="N", help="threads that share the session"
    )
    parser.add_argument("--allocator", metavar="NAME", help='"ortrocm" or "onnxruntime"')
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_shape_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=parse_shape,
        metavar="NAME=1x128",
        help=f"{meaning}; dimensions left open are 1",
    )


def execute(arguments: argparse.Namespace) -> int:
    if arguments.model and not os.path.isfile(arguments.model):
        raise ValueError(f"There is no model file {arguments.model!r}.")
    if arguments.all_gpus and arguments.threads > 1:
        raise ValueError("--all-gpus runs one thread on each GPU, so leave --threads out.")
    if arguments.option and settings.is_cpu(arguments.device):
        raise ValueError("--option is for a GPU's provider, so leave it out with --device cpu.")
    with stdout_to_stderr() if arguments.json else contextlib.nullcontext():
        report = _bench(arguments)
    print(
        json.dumps(report, indent=2) if arguments.json else printable(_render(report), keep="\n\t")
    )
    return 0


def _bench(arguments: argparse.Namespace) -> dict[str, Any]:
    session_type = session_class(required=True)
    from ortrocm.cli import bench_inputs
    from ortrocm.model.feeds import make_feed
    from ortrocm.pool import SessionPool

    model = arguments.model or bench_inputs.built_in_model()
    keywords = {"memory_limit": arguments.memory_limit, "allocator": arguments.allocator}
    keywords["while_compiling"] = "wait"
    keywords["pad"] = False  # Each shape's figures are those of its own program.
    keywords["providers"], shapes = providers_for(arguments.option), in_turn(arguments.shape)
    keywords |= {} if arguments.all_gpus else {"device": arguments.device}
    keywords |= {} if arguments.model else {"verify": False}  # It would give the CPU's answer.
    runner_type = SessionPool if arguments.all_gpus else session_type
    # The built-in model's small whole numbers are exact in fp16, and in nothing coarser.
    checked = not arguments.model and coarsest_precision(dict(arguments.option)) in ("fp32", "fp16")
    with runtime_errors(), runner_type(model, **keywords) as runner:
        sessions = [w.session for w in runner._workers] if arguments.all_gpus else [runner]
        plans = [] if arguments.json else [str(session.plan) for session in sessions]
        for plan in plans:
            print(plan, flush=True)
        make = make_feed if arguments.model else bench_inputs.built_in_feed
        feeds = [make(each, sessions[0].get_inputs()) for each in shapes]
        # A shape's program stays loaded once the shape has come back. The limit must allow for it.
        for session, feed in itertools.product(sessions, feeds * 2 if len(feeds) > 1 else ()):
            session.run(None, feed)

        timings = []
        for feed in feeds:
            check = functools.partial(bench_inputs.check_built_in, feed) if checked else _unchecked
            timing = {"shapes": {name: list(value.shape) for name, value in feed.items()}}
            if arguments.all_gpus:
                timings.append(timing | bench_pool.measure(runner, feed, check))
            else:
                timings.append(timing | _measure(runner, feed, check, arguments.threads))
        for session, plan in zip(sessions, plans, strict=False):
            # A run can add that the answers are suspect, or move the session to the CPU.
            for line in str(session.plan).splitlines():
                if line not in plan.splitlines():
                    print(line)

        compilers = list(filter(None, (s._lifecycle.owner.compiler for s in sessions)))
        report = {
            "model": arguments.model,
            "options": dict(arguments.option),
            "answer_checked": checked,
            **timings[-1],
            "timings": timings,
            "compile": compile_figures(compilers) if compilers else None,
        }
        if not arguments.all_gpus:
            report |= {"plan": _plan_fields(runner.plan), "memory": _memory(runner)}
        return report


def _unchecked(outputs: Any) -> None:
    """Nothing says what a user's model should answer."""


def compile_figures(compilers: list[Compiler]) -> dict[str, float]:
    spent = [compiler.compiles for compiler in compilers]
    return {
        "compiles": sum(each.count for each in spent),
        "compile_seconds": sum(each.seconds for each in spent),
        "loads": sum(each.loads for each in spent),
        "load_seconds": sum(each.load_seconds for each in spent),
    }


def _measure(
    session: Any, feed: dict[str, Any], check: Callable[[Any], None], threads: int
) -> dict[str, Any]:
    check(session.run(None, feed))  # not timed: it allocates, and MIGraphX compiles
    return bench_timing.measure(lambda: session.run(None, feed), check, threads)


def _threads(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= _MOST_THREADS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_MOST_THREADS}")
    return int(text)


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise OrtRocmError(
            f"ONNX Runtime cannot run this model or these shapes: {error}"
        ) from error


def _plan_fields(plan: Plan) -> dict[str, Any]:
    return {k: v for k, v in dataclasses.asdict(plan).items() if not k.startswith("_")}


def _memory(session: Any) -> dict[str, int] | None:
    try:
        usage = session.memory_usage()
    except ProviderError:
        return None
    suggested = math.ceil(usage.peak * _LIMIT_MARGIN / MIB) * MIB
    return {**dataclasses.asdict(usage), "suggested_limit": suggested} if usage.peak else None


def _render(report: dict[str, Any]) -> str:
    built_in = "built-in MatMul" + "; its answer matches numpy" * report["answer_checked"]
    lines = [f"model:      {report['model'] or built_in}"]
    if spent := report["compile"]:
        lines.append(
            f"compile:    {spent['compiles']} compiled in {spent['compile_seconds']:.2f} s, "
            f"{spent['loads']} loaded from the cache in {spent['load_seconds']:.2f} s"
        )
    for timing in report["timings"]:
        lines.append(f"inputs:     {format_shapes(tuple(timing['shapes'].items()))}")
        lines += bench_pool.render(timing) if "gpus" in timing else bench_timing.render(timing)
    if memory := report.get("memory"):
        lines += [
            f"memory:     {format_size(memory['held'])} held, {format_size(memory['peak'])} peak",
            f'set:        memory_limit="{memory["suggested_limit"] // MIB}MiB" for these shapes',
        ]
    return "\n".join(lines)
