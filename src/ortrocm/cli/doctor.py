"""Find out why a session would not reach the GPU, and how to fix it."""

import argparse
import os

from ortrocm.doctor.command import add_arguments, report

__all__ = ["add_arguments", "execute"]


def execute(arguments: argparse.Namespace) -> int:
    if arguments.model is not None and not os.path.isfile(arguments.model):
        raise ValueError(f"There is no model file {arguments.model!r}.")
    return report(arguments)
