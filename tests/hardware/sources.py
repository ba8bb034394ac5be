"""Options for the `host` marker that decide which SMI libraries a test finds."""

import importlib.util

import pytest

from tests.simulator import parts
from tests.simulator.build import stand_ins


def with_rocm_smi(release):
    return lambda: {"libraries": [parts.rocm_smi(release).parent]}


def smi_libraries(*, rocm_smi, amdsmi):
    def prepare():
        if not importlib.util.find_spec("amdsmi"):
            pytest.skip("needs the amdsmi package")
        # The loader stops at an empty file, and so never reaches a real library.
        broken = stand_ins() / "broken"
        broken.mkdir(exist_ok=True)
        for ending in ("", ".1", ".5", ".6", ".7"):
            (broken / f"librocm_smi64.so{ending}").touch()
        libraries = [stand_ins() / "amdsmi"] * amdsmi
        if rocm_smi:
            return {"libraries": libraries}
        # ortrocm tries each folder where the ROCm provider would look, so the real one is left out.
        return {"hip": False, "libraries": [broken, *libraries, stand_ins()]}

    return prepare


ONLY_AMDSMI = smi_libraries(rocm_smi=False, amdsmi=True)
