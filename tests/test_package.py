import os
import pickle
from pathlib import Path

import pytest

import ortrocm
from tests.support import builds, host, python


@builds("rocm", "migraphx", "cpu")
@host("radeon")
def test_import_is_light(tmp_path):
    code = """if True:
        import os, sys
        writes = []
        sys.addaudithook(lambda event, a: event == "open" and a[2] & 3 and writes.append(a[0]))
        import ortrocm
        heavy = {"onnxruntime", "numpy", "rich", "elftools", "amdsmi"}
        maps = open("/proc/self/maps").read()
        print(heavy & set(sys.modules), writes, len(os.listdir("/proc/self/task")),
              [name for name in ("libamd", "librocm", "libhsa") if name in maps])
    """
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "ORTROCM_MEMORY_LIMIT": "junk"}
    assert python(code, cwd=tmp_path, env=environment) == "set() [] 1 []\n"


def test_the_command_starts_where_the_extension_is_not_needed():
    assert 'ortrocm = "ortrocm.__main__:main"' in Path("pyproject.toml").read_text()


@host("radeon")
def test_without_onnx_runtime():
    output = python("""if True:
        import sys
        sys.modules["onnxruntime"] = None
        from ortrocm import *
        print(len(devices()), memory_info().total)
        try:
            InferenceSession("model.onnx")
        except ProviderError as error:
            print(error)
    """)
    assert output.startswith("1 17179869184\n")
    assert "onnxruntime-rocm, onnxruntime-migraphx" in output


@pytest.mark.parametrize("name", [name for name in ortrocm.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(ortrocm, name)("text")))
    assert (type(error).__name__, str(error)) == (name, "text")
    assert isinstance(error, ortrocm.OrtRocmError)


def test_pickles_name_records_by_their_public_path():
    assert b"ortrocm." not in pickle.dumps([ortrocm.MemoryUsage(1, 2), ortrocm.NoDeviceError()])
