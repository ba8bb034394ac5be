"""The time and the descriptors that 1,000 sessions in one process take, beside stock's."""

import functools
import time

import onnxruntime

import ortrocm
from tests.models import chain
from tests.simulator.driver import Driver
from tests.support import AMD, open_descriptors

COUNT, PARTS = 1000, 4

Driver.attach().handle_workspace = 0  # a thousand of rocBLAS's would not fit
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1  # or each session would start a pool of threads
makers = {
    "stock": onnxruntime.InferenceSession,
    "ortrocm": ortrocm.InferenceSession,
    "reserving": functools.partial(ortrocm.InferenceSession, memory_limit="8MiB", reserve=True),
}
stock_seconds = None
for name, make in makers.items():
    sessions = [make(chain(), options, [AMD])]
    descriptors, parts = open_descriptors(), []
    for _ in range(PARTS):
        start = time.process_time()
        sessions += [make(chain(), options, [AMD]) for _ in range(COUNT // PARTS)]
        parts.append(time.process_time() - start)
    stock_seconds = stock_seconds or sum(parts)
    print(
        f"{name}: {sum(parts):.2f} s of CPU, {sum(parts) / stock_seconds:.1f}x stock; the last "
        f"quarter takes {parts[-1] / parts[0]:.2f}x the first; "
        f"{open_descriptors() - descriptors} more descriptors than one session"
    )
    sessions.clear()
