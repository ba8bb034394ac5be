"""Runs node tests on a simulated host, one after another, as they arrive on a connection."""

import os
import re
import sys
import warnings
from multiprocessing.connection import Connection

import onnxruntime

import ortrocm
from tests.simulator.driver import Driver
from tests.support import MIGRAPHX

from .cases import difference


def on_stock(case):
    session = onnxruntime.InferenceSession(case.model)
    return _judged(case, session.run(None, case.feed)) or {"outcome": "right"}


def on_ortrocm(case):
    gpu = Driver.attach().gpu
    earlier_runs = gpu.gemms
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ortrocm.InferenceSession(case.model) as session:
            outputs = session.run(None, case.feed)
            # A first answer may be the CPU's although the session stays, so a second counts too.
            second = session.run(None, case.feed)
            provider = session.plan.provider
            remarks = re.findall(r"answers: (.*)", str(session.plan))[1:]
    moves = [str(each.message) for each in caught if each.category is ortrocm.CpuFallbackWarning]
    place = "gpu" if provider == MIGRAPHX and not moves else "cpu"
    right = {"outcome": place, "detail": "\n".join(moves)}
    seen = {"provider": provider, "migraphx_runs": gpu.gemms - earlier_runs}
    return {
        **(_judged(case, outputs) or _judged(case, second) or right),
        **seen,
        "remarks": remarks,
    }


def _judged(case, outputs):
    detail = difference(outputs, case.expected, case.rtol, case.atol)
    return detail and {"outcome": "wrong", "detail": detail}


def main(descriptor):
    os.set_inheritable(descriptor, False)  # A compiler's process must not keep it open.
    connection = Connection(descriptor)
    onnxruntime.set_default_logger_severity(3)
    while request := connection.recv():
        side, case = request
        try:
            result = {"stock": on_stock, "ortrocm": on_ortrocm}[side](case)
        except Exception as error:
            result = {"outcome": "error", "detail": f"{type(error).__name__}: {error}"}
        connection.send(result)


if __name__ == "__main__":
    main(int(sys.argv[1]))
