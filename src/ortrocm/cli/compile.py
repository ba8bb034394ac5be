"""Compile a model with MIGraphX ahead of time, and keep the programs in the cache."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ortrocm import settings
from ortrocm.cli import bench
from ortrocm.cli.ending import stdout_to_stderr
from ortrocm.cli.options import add_option_argument
from ortrocm.cli.shapes import in_turn
from ortrocm.compiling import dry_run
from ortrocm.compiling.cache_key import format_shapes
from ortrocm.compiling.compiler import Compiler
from ortrocm.errors import OrtRocmError
from ortrocm.providers.options import MIGRAPHX
from ortrocm.session import session_class

Shapes = dict[str, list[int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    bench.add_shape_argument(parser, "an input's shape; name the input again for another program")
    add_option_argument(parser, "a provider option that the program will pass too")
    parser.add_argument("--device", help='an index, PCI address or UUID, or "auto"')
    parser.add_argument(
        "--check", action="store_true", help="compile nothing; exit 0 only if all is cached"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    session_type = session_class(required=True)
    from ortrocm.model.feeds import make_feed

    if not os.path.isfile(arguments.model):
        raise ValueError(f"There is no model file {arguments.model!r}.")
    if setting := settings.cpu_setting(arguments.device):
        raise ValueError(f"Only a GPU has programs to compile, and {setting} is 'cpu'.")
    options, runs = dict(arguments.option), in_turn(arguments.shape)
    if not (folder := settings.cache_settings(options).folder):
        raise ValueError("The compile cache is turned off. Set ORTROCM_CACHE_DIR to a folder.")
    keywords = {"providers": [(MIGRAPHX, options)], "device": arguments.device, "require_gpu": True}
    keywords["verify"] = False  # a pass on made-up inputs would not be stored
    with bench.runtime_errors(), killed_by_ctrl_c(), contextlib.ExitStack() as stack:
        if arguments.check:
            stack.enter_context(_only_checking(folder))
        with _progress("Loading the model"), stdout_to_stderr():
            session = stack.enter_context(
                session_type(arguments.model, while_compiling="wait", **keywords)
            )
        compiler = _compiler_of(session)
        runs = _with_covers(session, runs)
        results: list[dict[str, Any]] = []
        for number, shapes in enumerate(runs, 1):
            feed = make_feed(shapes, session.get_inputs())
            text = format_shapes(tuple((name, value.shape) for name, value in feed.items()))
            with _progress(title := f"[{number}/{len(runs)}] {text}"), stdout_to_stderr():
                session.run(None, feed)
            _check_stored(compiler)
            results.append(_result(feed, compiler, results))
            if not arguments.json:
                print(f"{title}: {_render(results[-1])}", flush=True)
    report = {"model": arguments.model, "folder": folder, "runs": results}
    print(json.dumps(report, indent=2) if arguments.json else f"The programs are in {folder}.")
    return 0


def _with_covers(session: Any, runs: list[Shapes]) -> list[Shapes]:
    """The whole shapes of each run, and then those that a session may pad such feeds to.

    A mistake in the last one is found here, and so does not cost the minutes of the others.
    """
    from ortrocm.model.feeds import make_feed

    feeds = (make_feed(shapes, session.get_inputs()) for shapes in runs)
    given = [{name: value.shape for name, value in feed.items()} for feed in feeds]
    steps = session._lifecycle.owner.steps
    padder, steps.padder = steps.padder, None  # each run here must get a program of its own
    covers = [each for each in padder.covers_for(given) if each not in given] if padder else []
    return [{name: list(shape) for name, shape in each.items()} for each in given + covers]


@contextlib.contextmanager
def _only_checking(folder: str) -> Iterator[None]:
    """It loads each program, so a damaged one counts as missing."""
    with dry_run.compiling_nothing() as lacking:
        try:
            yield
        except Exception:
            if not lacking:
                raise
    if lacking:
        raise OrtRocmError(
            f"The cache in {folder} lacks {lacking[0]}. Run the same command without --check."
        )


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
    if compiler.has_lost_entries():
        raise OrtRocmError(
            "The cache has not been filled: these programs pass its limit together, so the later "
            "have replaced the earlier. Raise ORTROCM_CACHE_LIMIT."
        )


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
