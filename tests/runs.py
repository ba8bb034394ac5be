"""Inputs, runs and checks for the models that shift their input."""

import time

import numpy as np
import onnxruntime

import ortrocm
from tests.differential.models import CHANNELS, COLUMNS, WIDTH, shifting
from tests.simulator.hosts import MIB

WHILE_IT_LASTS = 10**9  # refusals in a row


def numbers(mebibytes, seed=0):
    """An input for `shifting` models."""
    count = int(mebibytes * MIB) // (4 * WIDTH)
    values = np.random.default_rng(seed).integers(1, 100, (count, WIDTH), np.int8)
    return values.astype(np.float32)


def images(batch, seed=0):
    """An input for convolutions, of a quarter MiB an image."""
    return numbers(batch / 4, seed).reshape(batch, CHANNELS, -1, COLUMNS)


def run(session, x, options=None):
    return session.run(None, {"x": x}, options)[0]


def run_bound(session, x):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def assert_shifted(y, x, places=0):
    assert y.shape == x.shape
    wrong = np.count_nonzero(y != np.roll(x, places, -1))
    assert not wrong, f"{wrong} of {x.size} numbers are wrong"


def start_hip():
    """HIP takes memory of its own at first use."""
    with ortrocm.InferenceSession(shifting(1)) as session:
        run(session, numbers(0.01))


def left_behind(driver):
    """What is allocated once a session has come and gone, and has had idle blocks given back."""
    start_hip()
    return driver.gpu.allocated


def leave_free(driver, size):
    """Another program takes the rest of the GPU. HIP's cache of emptied blocks counts as free."""
    gpu = driver.gpu
    driver.occupy(compute=gpu.total - gpu.held - max(size - gpu.hip_cached, 0))


def options_with(**attributes):
    options = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def wait_until(condition):
    """The watchdog ends a wait that is in vain."""
    while not condition():
        time.sleep(0.001)
