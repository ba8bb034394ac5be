"""Compile a model with MIGraphX ahead of time, and keep the programs in the cache."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ortrocm import settings
from ortrocm.cli import bench
from ortrocm.compiling.cache_key import format_shapes
from ortrocm.compiling.compiler import Compiler
from ortrocm.errors import OrtRocmError
from ortrocm.providers.options import MIGRAPHX
from ortrocm.session import session_class

Shapes = dict[str, list[int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    bench.add_shape_argument(parser, "an input's shape; name the input again for another program")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=parse_option,
        metavar="NAME=VALUE",
        help="a provider option that the program will pass too, like migraphx_fp16_enable=1",
    )
    parser.add_argument("--device", help='an index, PCI address or UUID, or "auto"')
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    session_type = session_class(required=True)
    from ortrocm.model.feeds import make_feed

    if not os.path.isfile(arguments.model):
        raise ValueError(f"There is no model file {arguments.model!r}.")
    options, runs = dict(arguments.option), _runs(arguments.shape)
    if not (folder := settings.cache_settings(options).folder):
        raise ValueError("The compile cache is turned off. Set ORTROCM_CACHE_DIR to a folder.")
    keywords = {"providers": [(MIGRAPHX, options)], "device": arguments.device, "require_gpu": True}
    with bench.runtime_errors(), killed_by_ctrl_c(), contextlib.ExitStack() as stack:
        with _progress("Loading the model"):
            session = stack.enter_context(session_type(arguments.model, **keywords))
        compiler = _compiler_of(session)
        for shapes in runs:  # a mistake in the last one should not cost the minutes of the others
            make_feed(shapes, session.get_inputs())
        results: list[dict[str, Any]] = []
        for number, shapes in enumerate(runs, 1):
            feed = make_feed(shapes, session.get_inputs())
            text = format_shapes(tuple((name, value.shape) for name, value in feed.items()))
            with _progress(title := f"[{number}/{len(runs)}] {text}"):
                session.run(None, feed)
            _check_stored(compiler)
            results.append(_result(feed, compiler, results))
            if not arguments.json:
                print(f"{title}: {_render(results[-1])}", flush=True)
    report = {"model": arguments.model, "folder": folder, "runs": results}
    print(json.dumps(report, indent=2) if arguments.json else f"The programs are in {folder}.")
    return 0


def parse_option(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name.strip() and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not like migraphx_fp16_enable=1")
    return name.strip(), value.strip()


def _runs(given: list[tuple[str, list[int]]]) -> list[Shapes]:
    """The nth shape of each input goes with the others' nth. An only one goes with all."""
    by_input = defaultdict(list)
    for name, shape in given:
        by_input[name].append(shape)
    count = max(map(len, by_input.values()), default=1)
    if uneven := [name for name, shapes in by_input.items() if len(shapes) not in (1, count)]:
        raise ValueError(
            f"--shape names {uneven[0]!r} {len(by_input[uneven[0]])} times, and another input "
            f"{count} times. Name each input once, or once for each of the {count} programs."
        )
    return [{name: s[n % len(s)] for name, s in by_input.items()} for n in range(count)]


def _compiler_of(session: Any) -> Compiler:
    compiler: Compiler | None = session._lifecycle.owner.compiler
    if not compiler:
        raise OrtRocmError(
            f"There is nothing to compile: the model runs on {session.plan.provider}, "
            "and only MIGraphX compiles."
        )
    compiler.warns_of_many_shapes = False
    return compiler


def _check_stored(compiler: Compiler) -> None:
    if reason := compiler.compiles.not_stored:
        raise OrtRocmError(f"The cache has not been filled: {reason}.")
    if not compiler.compiles.count + compiler.compiles.loads:
        raise OrtRocmError("There is nothing to compile: MIGraphX takes no part of this model.")


def _result(
    feed: dict[str, Any], compiler: Compiler, earlier: list[dict[str, Any]]
) -> dict[str, Any]:
    """The first also has what was compiled as the model was loaded."""
    totals = bench.compile_figures([compiler])
    return {
        "shapes": {name: list(value.shape) for name, value in feed.items()},
        **{name: total - sum(run[name] for run in earlier) for name, total in totals.items()},
    }


def _render(result: dict[str, Any]) -> str:
    return f"compiled in {result['compile_seconds']:.1f} s" if result["compiles"] else "cached"


@contextlib.contextmanager
def _progress(title: str) -> Iterator[None]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        print(f"{title} ...", file=sys.stderr, flush=True)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        console.show_cursor()  # after Ctrl-C nobody would
        progress.add_task(title, total=None)
        yield


@contextlib.contextmanager
def killed_by_ctrl_c() -> Iterator[None]:
    """Python would raise KeyboardInterrupt only once the compile has ended."""
    with contextlib.ExitStack() as stack:
        is_pythons = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_pythons and threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGINT, before)
        yield
