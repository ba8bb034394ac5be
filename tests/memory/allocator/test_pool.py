"""Builds csrc/memory with the C++ tests in this folder, without Python, and runs them."""

from pathlib import Path

import pytest

from tests.support import builds, run

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


@pytest.mark.parametrize(
    "sanitizer",
    [
        None,
        # Only where hosts can be simulated: a container may forbid what sanitizers need.
        pytest.param("address,undefined", marks=builds("rocm")),
        pytest.param("thread", marks=builds("rocm")),
    ],
)
def test_the_pool_keeps_its_rules(sanitizer, tmp_path):
    sources = sorted([*CSRC.glob("memory/*.cpp"), *HERE.glob("*.cpp")])
    unit, program = tmp_path / "unit.cpp", tmp_path / "pool"
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    flags, prefix = ["-std=c++17", "-pthread", "-g1", "-D_GLIBCXX_ASSERTIONS", "-I", CSRC], []
    if sanitizer:
        flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
        prefix = ["setarch", "-R"]  # GCC's sanitizers crash on kernels that randomise many bits
    built = run("c++", *flags, unit, "-o", program)
    assert built.returncode == 0, built.stderr

    result = run(*prefix, program)
    assert result.returncode == 0, result.stderr
    count = sum(source.read_text().count("\nTEST(") for source in sources)
    assert result.stdout == f"{count} passed\n"
