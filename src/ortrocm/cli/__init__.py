"""The command line. Results go to stdout and remarks to stderr."""

import argparse
import importlib.metadata
from collections.abc import Sequence

from ortrocm.cli import bench, cache, compile, devices, doctor, ending, metrics, run, verify


def main(argv: Sequence[str] | None = None) -> int:
    return ending.status_of(lambda: _execute(argv))


def _execute(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="ortrocm", description="ONNX Runtime on AMD GPUs.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("ortrocm")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (devices, bench, compile, cache, verify, doctor, run, metrics):
        summary = (command.__doc__ or "").partition("\n")[0]
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    arguments = parser.parse_args(argv)
    status: int = arguments.execute(arguments)
    return status
