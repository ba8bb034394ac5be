"""`--option NAME=VALUE`, which passes an option to the execution provider."""

import argparse

from ortrocm.providers.options import MIGRAPHX, ROCM, Options, translate


def add_option_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_parse_option,
        metavar="NAME=VALUE",
        help=f"{meaning}, like migraphx_fp16_enable=1",
    )


def providers_for(given: list[tuple[str, str]]) -> list[tuple[str, Options]] | None:
    """Some wheels have both of AMD's providers, so the options say which one is meant."""
    if not (options := dict(given)):
        return None
    for_rocm, for_migraphx = (len(translate(options, name)[0]) for name in (ROCM, MIGRAPHX))
    return [(ROCM if for_rocm > for_migraphx else MIGRAPHX, options)]


def _parse_option(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name.strip() and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not like migraphx_fp16_enable=1")
    return name.strip(), value.strip()
