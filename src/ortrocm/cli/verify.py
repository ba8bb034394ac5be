"""Compare a model's answers on the GPU with the CPU's, and find the first node at fault."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ortrocm.cli.compile import killed_by_ctrl_c
from ortrocm.cli.ending import remark, stdout_to_stderr
from ortrocm.cli.options import add_option_argument, providers_for
from ortrocm.cli.shapes import parse_shape
from ortrocm.compiling.cache_key import format_shapes
from ortrocm.session import session_class
from ortrocm.text import printable
from ortrocm.verification.result import Verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--inputs", metavar="FILE.npz", help="default: they are made up")
    inputs.add_argument(
        "--shape",
        action="append",
        default=[],
        type=parse_shape,
        metavar="NAME=1x128",
        help="a made-up input's shape; an open batch is 1, and other open dimensions are 32",
    )
    add_option_argument(parser, "a provider option")
    parser.add_argument("--device", help='an index, PCI address or UUID, or "auto"')
    parser.add_argument("--rtol", type=float, help="the relative error allowed in each element")
    parser.add_argument("--atol", type=float, help="the absolute error allowed in each element")
    parser.add_argument(
        "--save-case", metavar="FOLDER", help="write the smallest model and input that still fail"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    session_class(required=True)
    from ortrocm.session.verifier import Verifier
    from ortrocm.verification.inputs import read_feed

    shapes = dict(arguments.shape)
    if len(shapes) < len(arguments.shape):
        raise ValueError("--shape names an input twice. Run the command once for each shape.")
    feed = None if arguments.inputs is None else read_feed(arguments.inputs)
    keywords = {"providers": providers_for(arguments.option), "device": arguments.device}
    with stdout_to_stderr(), killed_by_ctrl_c(), _progress_bar() as progress:
        tolerance = arguments.rtol, arguments.atol
        verifier = Verifier(arguments.model, *tolerance, arguments.save_case, keywords, progress)
        result = verifier.verify(feed, shapes)

    report = {
        "model": arguments.model,
        "inputs": arguments.inputs,
        "shapes": {name: list(value.shape) for name, value in verifier.feed.items()},
        **dataclasses.asdict(result, dict_factory=_finite),
        "case": arguments.save_case if verifier.saved else None,
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(map(printable, _render(report, result, verifier.where))))
    if verifier.saved:
        remark(_about_case(arguments, len(verifier.saved.graph.nodes)))
    elif arguments.save_case is not None:
        remark("No case is saved, since no difference was found.")
    return 0 if result else 1


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN and no infinity."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields}


def _render(report: dict[str, Any], result: Verification, where: str | None) -> Iterator[str]:
    yield f"model:   {report['model']}" + f", with {where}" * bool(where)
    if report["shapes"]:
        shapes = format_shapes(tuple(report["shapes"].items()))
        yield f"inputs:  {shapes} ({report['inputs'] or 'made up'})"
    if result.outputs:
        rows = [("output", "relative error", "largest error", "")]
        for output in result.outputs:
            errors = output.relative_error, output.largest_error
            relative, largest = ("-" if error is None else f"{error:.2g}" for error in errors)
            remarks = output.verdict + f": it {output.reason}" * bool(output.reason)
            rows.append((printable(output.name), relative, largest, remarks))
        width = max(len(row[0]) for row in rows)
        yield ""
        yield from (f"{a:{width}}  {b:>14}  {c:>13}  {d}".rstrip() for a, b, c, d in rows)
        yield ""
    yield f"verdict: {result.verdict}" + f": {result.reason}" * (not result)
    if result.node:
        yield f"node:    {result.node}"


def _about_case(arguments: argparse.Namespace, nodes: int) -> str:
    from ortrocm.verification.cases import INPUTS_FILE, MODEL_FILE

    model, inputs = (os.path.join(arguments.save_case, name) for name in (MODEL_FILE, INPUTS_FILE))
    command = ["ortrocm", "verify", model, "--inputs", inputs]
    command += [f"--option={name}={value}" for name, value in arguments.option]
    bounds = {"rtol": arguments.rtol, "atol": arguments.atol}
    command += [f"--{name}={value}" for name, value in bounds.items() if value is not None]
    return (
        f"The smallest case that still fails has {nodes} node{'s' * (nodes != 1)}. Its files may "
        "hold the model's weights and your input, so look before you share them. To repeat it:\n"
        f"  {shlex.join(command)}"
    )


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], object]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step, done, most: print(f"[{done + 1}/{most}] {step} ...", file=sys.stderr)
        return
    count = TextColumn("{task.completed} of at most {task.total} compiles")
    columns = TextColumn("{task.description}"), BarColumn(), count, TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        console.show_cursor()  # After Ctrl-C nobody would.
        task = bar.add_task("Running on the CPU", total=1)
        yield lambda step, done, most: bar.update(
            task, description=step, completed=done, total=most
        )
