from pathlib import Path

import pytest

from tests.simulator import parts
from tests.simulator.requirements import X86_64
from tests.support import run

HERE = Path(__file__).parent


@pytest.mark.skipif(not X86_64, reason="conda-forge has rocm_smi for x86-64 only")
@pytest.mark.parametrize("rocm_smi", parts.ROCM_SMI_RELEASES)
def test_our_declarations_agree_with_amds_headers(rocm_smi):
    flags = ["-std=c++17", "-fsyntax-only", "-I", HERE.parents[1] / "csrc"]
    flags += ["-I", parts.prefix("hip-headers")]
    flags += ["-I", parts.prefix(f"rocm-smi-{rocm_smi}") / "include"]
    if rocm_smi != "5.7.1":
        flags += ["-DHAS_THREAD_ONLY_FLAG"]
    result = run("c++", *flags, HERE / "declarations.cpp")
    assert result.returncode == 0, result.stderr
