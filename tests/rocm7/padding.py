"""Padding on the real MIGraphX: one program of all-MiniLM-L6-v2 answers feeds of other shapes.

It fails unless the padded answer, and the padded and split one, come from that program and are
within 1e-4 of what the CPU provider gives for the feed as it is.
"""

import sys
import tempfile

import numpy as np
import onnxruntime

import ortrocm
from tests.models import minilm
from tests.simulator.driver import Driver
from tests.support import CPU, MIGRAPHX

from . import embeddings, host

TOLERANCE = 1e-4


def feeds():
    """The first is the longest, so that its program covers the others."""
    whole = embeddings.tokenised()
    longer = {name: np.pad(value[:2], [(0, 0), (0, 2)]) for name, value in whole.items()}
    for name, value in whole.items():
        longer[name][:, -3:] = value[0, -3:]
    return {
        "exact": longer,
        "padded": {name: value[1:2, :7] for name, value in whole.items()},
        "padded and split": {name: value[1:] for name, value in whole.items()},
    }


def start():
    """On the simulated host. The check of first answers would replace a bad one."""
    driver, answers = Driver.attach(), {}
    with ortrocm.InferenceSession(minilm(), verify=False) as session:
        for name, feed in feeds().items():
            answers[name] = session.run(None, feed)[0].tolist()
        plan = session.plan
    host.report(answers=answers, compiles=driver.compiles, provider=plan.provider, plan=str(plan))


def main():
    with tempfile.TemporaryDirectory() as cache:
        command = (__spec__.name, "start")
        seen = host.report_of(
            host.worker_on(host.DEFAULT, "both", *command, ORTROCM_CACHE_DIR=cache)
        )
    print(f"{seen['plan']}\ncompiles: {seen['compiles']}")
    cpu = onnxruntime.InferenceSession(minilm(), providers=[CPU])
    for name, feed in feeds().items():
        answer, (expected,) = np.array(seen["answers"][name]), cpu.run(None, feed)
        if answer.shape != expected.shape:
            sys.exit(f"The {name} answer has the shape {answer.shape}, not {expected.shape}.")
        error = np.abs(answer - expected).max()
        print(f"{name}, {feed['input_ids'].shape}: within {error:.1e} of the CPU provider")
        # Another order of summation always moves the last bits.
        if not 0 < error <= TOLERANCE:
            sys.exit(f"It should be MIGraphX's own answer, and within {TOLERANCE}.")
    if (seen["provider"], seen["compiles"]) != (MIGRAPHX, 1):
        sys.exit("One program on MIGraphX should have given all the answers.")


if __name__ == "__main__":
    start() if sys.argv[1:] else main()
