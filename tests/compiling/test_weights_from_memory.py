"""A program holds its model's weights, and those given in memory may be meant for no disk."""

import os

import numpy as np
import onnxruntime
import pytest

import ortrocm
from tests.models import rows
from tests.support import host

from .support import (
    COMPILED,
    LOADED,
    WIDTH,
    check,
    cost,
    on_migraphx,
    saved,
    stored,
    times,
    warnings_in,
)

pytestmark = [on_migraphx, host("radeon")]


def in_a_memory_file(content):
    os.write(descriptor := os.memfd_create("decrypted"), content)
    return (f"/proc/self/fd/{descriptor}",)


def through_a_pipe(content):
    read, write = os.pipe()
    os.write(write, content)
    os.close(write)
    return (f"/dev/fd/{read}",)


def in_the_options(content):
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", WEIGHT)
    return saved(content), options


WEIGHT = onnxruntime.OrtValue.ortvalue_from_numpy(2 * np.eye(WIDTH, dtype=np.float32))


@pytest.mark.parametrize(
    "given", [lambda content: (content,), in_a_memory_file, through_a_pipe, in_the_options]
)
def test_programs_stay_in_memory(given, caplog):
    session = ortrocm.InferenceSession(*given(times(2)))
    assert cost(lambda: [check(session, 2, rows(n)) for n in (1, 2, 1, 2)]) == (2, 0)
    assert stored() == []
    (message,) = warnings_in(caplog)
    assert "only in a folder that ORTROCM_CACHE_DIR names" in message


def start_from_bytes():
    return cost(lambda: check(ortrocm.InferenceSession(times(2)), 2, rows()))


def test_they_go_to_a_folder_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTROCM_CACHE_DIR", str(tmp_path))
    assert [start_from_bytes(), start_from_bytes()] == [COMPILED, LOADED]
    assert (len(stored(tmp_path)), stored()) == (1, [])
