"""Each layout in the table holds on the installed release. `nox -s releases` tries the others."""

import numpy as np
import onnxruntime

import ortrocm
from ortrocm.ort import c_api, copying, run_entries, versions
from tests.models import chain, rows
from tests.support import CPU, builds, python

pytestmark = builds("cpu", "rocm", "migraphx")


def test_the_table_covers_the_installed_release():
    assert versions.OLDEST <= versions.VERSION <= versions.NEWEST, versions.__doc__


def test_options_are_copied_whole_and_apart():
    assert c_api.obstacle() is None
    original = onnxruntime.SessionOptions()
    original.logid = "a name too long to be stored in place"
    original.add_session_config_entry("key", "value")
    original.add_free_dimension_override_by_name("batch", 3)
    copy = copying.copy(original)
    original.logid = "changed"
    del original
    assert (copy.logid[:6], c_api.config_entry(copy, "key")) == ("a name", "value")
    assert c_api.config_entry(copy, "another") is None
    assert onnxruntime.InferenceSession(chain(), copy, [CPU]).get_inputs()[0].shape == [3, 8]


def test_a_copy_is_never_placed_in_an_object_that_is_too_small():
    python("""
import onnxruntime
from ortrocm import _native
from ortrocm.ort import c_api

assert c_api.obstacle() is None
small = onnxruntime.RunOptions()
small.logid = "intact"
assert not _native.copy_options(small, onnxruntime.SessionOptions())
assert small.logid == "intact"
""")


def test_all_entries_of_run_options_are_found():
    options, entries = onnxruntime.RunOptions(), {f"key {n}" * n: str(n) for n in range(1, 20)}
    for key, value in entries.items():
        options.add_run_config_entry(key, value)
    assert run_entries.config_entries(options) == entries


def test_the_private_names_serve_a_session_and_a_binding():
    session = ortrocm.InferenceSession(chain(), providers=[CPU])
    binding = session.io_binding()
    binding.bind_cpu_input("x", rows()["x"])
    binding.bind_output("y")
    session.set_providers([CPU])
    session.run_with_iobinding(binding)
    for answer in (*binding.copy_outputs_to_cpu(), *session.run(None, rows())):
        np.testing.assert_array_equal(answer, rows()["x"])
