"""Other processes on the same host. They are forked, so the test must not have started HIP."""

import fcntl
import multiprocessing
import os
from pathlib import Path

import onnxruntime

import ortrocm
from tests.models import chain, mebibytes

context = multiprocessing.get_context("fork")


def ledger():
    return Path(f"/dev/shm/ortrocm-{os.getuid()}")


def claim_files():
    return list(ledger().glob("*.claim"))


def hold(path, content=None):
    """Locks a file or folder as a live process would, until the result is closed."""
    if content is not None:
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_bytes(content)
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


class Worker:
    """A process that makes one session, and keeps it until it is killed."""

    def __init__(self, barrier=None, *, env=None, run=0, then=None, afterwards=None, **arguments):
        ortrocm.InferenceSession, chain(256)
        self._pipe, theirs = context.Pipe()

        def main():
            onnxruntime.set_default_logger_severity(4)
            os.environ.update(env or {})
            if barrier:
                barrier.wait()
            try:
                session = ortrocm.InferenceSession(chain(256), **arguments)
                if run:
                    session.run(None, mebibytes(run))
                theirs.send(then(session) if then else session.plan)
                if afterwards:
                    afterwards(session)
            except Exception as error:
                theirs.send(error)
            theirs.recv()

        self.process = context.Process(target=main, daemon=True)
        self.process.start()

    def outcome(self, timeout=100):
        """The session's plan, or its error; None if there is neither yet."""
        return self._pipe.recv() if self._pipe.poll(timeout) else None

    def kill(self):
        self.process.kill()
        self.process.join()


def started_together(count, **arguments):
    barrier = context.Barrier(count)
    workers = [Worker(barrier, **arguments) for _ in range(count)]
    return workers, [worker.outcome() for worker in workers]
