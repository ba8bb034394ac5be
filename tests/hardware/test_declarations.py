from pathlib import Path

import pytest

from tests.simulator import parts
from tests.support import run

HERE = Path(__file__).parent


@pytest.mark.parametrize("rocm_smi", ["system", "7.0.2"])
def test_our_declarations_agree_with_amds_headers(rocm_smi):
    headers = ("/usr/include/hip/hip_runtime_api.h", "/usr/include/rocm_smi/rocm_smi.h")
    if not all(Path(header).exists() for header in headers) or not parts.rocm_smi(rocm_smi):
        pytest.skip(f"needs libamdhip64-dev, librocm-smi-dev and the {rocm_smi} rocm_smi")
    flags = ["-std=c++17", "-fsyntax-only", "-I", HERE.parents[1] / "csrc"]
    if rocm_smi != "system":
        flags += ["-DHAS_THREAD_ONLY_FLAG", "-I", parts.rocm_smi(rocm_smi).parents[1] / "include"]
    result = run("c++", *flags, HERE / "declarations.cpp")
    assert result.returncode == 0, result.stderr
