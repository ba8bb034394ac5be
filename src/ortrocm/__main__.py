"""The `ortrocm` command. Where the extension cannot be imported, only the doctor is left."""

import argparse
import os
import sys

import ortrocm
from ortrocm.text import printable


def main() -> int:
    if ortrocm._import_failure is None:
        from ortrocm import cli

        return cli.main()
    try:
        return _doctor_alone()
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or it fails again at exit
        sys.exit(f"ortrocm: {error.strerror}.")


def _doctor_alone() -> int:
    from ortrocm.doctor import command

    if sys.argv[1:2] != ["doctor"]:
        sys.exit(f"ortrocm: {printable(str(ortrocm._import_failure))}")
    parser = argparse.ArgumentParser(prog="ortrocm doctor")
    command.add_arguments(parser)
    return command.report(parser.parse_args(sys.argv[2:]))


if __name__ == "__main__":
    raise SystemExit(main())
