"""Tells a process that hangs from one that is waiting for its turn on a busy machine.

The clock cannot: at a low priority, a step of one second may take minutes. So time counts against
a step only while every thread of the process and of its descendants sleeps, or as CPU time.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

MOST_CPU_SECONDS = 120
SHOW_THREADS = signal.SIGUSR1  # The watched processes register it with faulthandler.
_TICK = 0.1


def wait(process, progress, patience):
    """Returns the process's exit status, and kills it if it hangs.

    It hangs if it sleeps for `patience` seconds in all while `progress()` stays the same.
    """
    mark = None
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_TICK)
        if mark != (mark := progress()):
            asleep, cpu_at_start = 0, None
            continue
        family = _family(process.pid)
        cpu = sum(family.values())
        cpu_at_start = cpu if cpu_at_start is None else cpu_at_start
        asleep += _TICK * all(map(_is_asleep, family))
        if asleep > patience or cpu - cpu_at_start > MOST_CPU_SECONDS:
            spent = f"{asleep:.0f} s asleep and {cpu - cpu_at_start:.0f} s of CPU time"
            print(f"A hang: one step has spent {spent}.", file=sys.stderr, flush=True)
            _show_threads_and_kill(family)
            return process.wait()


def _show_threads_and_kill(family):
    for number in (SHOW_THREADS, signal.SIGKILL):
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            time.sleep(_TICK)
            for _ in range(100):  # It is writing its stacks for as long as it is awake.
                if not _is_asleep(pid):
                    time.sleep(_TICK)


def _family(root):
    """The CPU seconds of a process and of each of its descendants, by their ids."""
    everyone = _statuses(Path("/proc"))
    family = [root] if root in everyone else []
    for parent in family:
        family += [pid for pid, fields in everyone.items() if int(fields[1]) == parent]
    ticks = os.sysconf("SC_CLK_TCK")
    return {pid: sum(map(int, everyone[pid][11:15])) / ticks for pid in family}


def _is_asleep(pid):
    """A thread is in state R if it runs or waits for a CPU, and in D if it waits for the disk."""
    return all(fields[0] not in "RD" for fields in _statuses(Path(f"/proc/{pid}/task")).values())


def _statuses(folder):
    """The fields of each `stat` file in proc(5), from the state on. What ends is left out."""
    statuses = {}
    with contextlib.suppress(OSError):
        for name in filter(str.isdigit, os.listdir(folder)):
            with contextlib.suppress(OSError):
                fields = (folder / name / "stat").read_bytes().rpartition(b")")[2]
                statuses[int(name)] = fields.decode().split()
    return statuses
