"""The command line. Results go to stdout and remarks to stderr."""

import argparse
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence

from ortrocm.cli import bench, cache, compile, devices, doctor, metrics, run
from ortrocm.errors import OrtRocmError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ortrocm", description="ONNX Runtime on AMD GPUs.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("ortrocm")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (devices, bench, compile, cache, doctor, run, metrics):
        summary = (command.__doc__ or "").partition("\n")[0]
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _remark(message)
            status: int = arguments.execute(arguments)
            sys.stdout.flush()
            return status
    except (OrtRocmError, ValueError) as error:
        _remark(error)
        return 1 if isinstance(error, OrtRocmError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _remark(message: object) -> None:
    print(f"ortrocm: {message}", file=sys.stderr)
