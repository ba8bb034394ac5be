"""Ends every command with an exit status and at most one remark, on any terminal."""

import contextlib
import ctypes
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator

from ortrocm import variables
from ortrocm.errors import OrtRocmError
from ortrocm.text import printable


def status_of(command: Callable[[], int]) -> int:
    _prepare_streams()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: remark(message)
            variables.warn_of_unknown(os.environ)
            try:
                return command()
            finally:
                _flush()
    except (OrtRocmError, ValueError) as error:
        remark(error)
        return 1 if isinstance(error, OrtRocmError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        remark(_explain(error))
        return 1


def remark(message: object) -> None:
    text = printable(str(message), keep="\n\t")
    with contextlib.suppress(OSError):  # stderr may be on the full disk too
        print(f"ortrocm: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """MIGraphX prints to stdout while it compiles."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # it was closed
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            # Unbuffered, a failed write would happen inside argparse, which hides it.
            by_line = stream.line_buffering or name == "stderr"
            stream.reconfigure(
                errors="backslashreplace", write_through=False, line_buffering=by_line
            )


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python would try again at exit, and print the exception.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"This machine is out of memory. {error}".strip()
    if isinstance(error, OSError) and error.strerror:
        if "temporary directory" in error.strerror:
            return f"{error.strerror}. Set TMPDIR to a folder that can be written."
        return f"{error.filename!r}: " * bool(error.filename) + f"{error.strerror}."
    return f"{type(error).__name__}: {error}. PYTHONDEVMODE=1 shows the traceback."
