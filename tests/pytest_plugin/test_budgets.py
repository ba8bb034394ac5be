"""The marker's budgets, and what the reports say of each test."""

import itertools
from unittest.mock import ANY
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from ortrocm.pytest_plugin import summary
from ortrocm.sizes import MIB, format_size
from tests.models import chain
from tests.pytest_plugin.conftest import MODELS
from tests.support import NO_GUARD, amd_builds, builds, host


def properties(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {
        case.get("name"): [(each.get("name"), each.get("value")) for each in case.iter("property")]
        for case in cases
    }


def table(text):
    """The cells' text as a reader sees it. Markup in a cell fails the test."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    rows = []
    for before, token in itertools.pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif before.type in ("td_open", "th_open"):
            assert {part.type for part in token.children} <= {"text", "code_inline"}
            rows[-1].append("".join(part.content for part in token.children))
    return rows[1:]


MEMORY = """
    pytestmark = pytest.mark.rocm(max_memory="30MiB")

    def use(size):
        session = ortrocm.InferenceSession(chain(256))
        session.run(None, mebibytes(size))
        return session

    def load():
        return ortrocm.InferenceSession(chain(2048, 1, 1))  # 16 MiB of weights

    @pytest.fixture(scope="module")
    def shared(): return use(1)

    @pytest.fixture(scope="module")
    def heavy(): return load(), load()

    def test_within(): use(8)
    def test_over(): use(16).close()
    def test_together(): load(), load()
    def test_in_turn(): load(); load()

    @pytest.mark.rocm(max_memory="1GiB")
    def test_own_budget(shared, heavy): shared.run(None, mebibytes(32))

    def test_after_a_large_one(shared): shared.run(None, mebibytes(1))

    @pytest.mark.rocm(max_compiles=9)
    def test_inherited(shared): shared.run(None, mebibytes(16))

    @pytest.mark.xfail(strict=True)
    def test_expected(): use(16)

    def test_own_failure(): use(16); assert "this" == "its own"
"""


@amd_builds
@host("radeon")
def test_a_test_that_holds_too_much_fails_with_the_figures(suite, driver, tmp_path):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    found, output = suite(MEMORY, "--junitxml=junit.xml", imports=MODELS)
    assert found == {
        **dict.fromkeys(["within", "in_turn", "own_budget", "after_a_large_one"], "PASSED"),
        **dict.fromkeys(["over", "together", "inherited", "own_failure"], "FAILED"),
        "expected": "XFAIL",
    }, output
    assert "MiB of GPU memory at its peak, and max_memory is 30 MiB." in output
    assert "'this' == 'its own'" in output
    peaks = {
        k: int(dict(v)["rocm_peak_memory"]) for k, v in properties(tmp_path / "junit.xml").items()
    }
    assert 32 * MIB <= peaks["test_over"] < 40 * MIB
    assert max(peaks.values()) == peaks["test_own_budget"] == driver.gpu.allocated_peak


@builds("migraphx")
@host("radeon")
def test_compiles_are_counted_and_loads_from_the_cache_are_not(suite, driver, tmp_path):
    (tmp_path / "model.onnx").write_bytes(chain(256))
    code = """
        pytestmark = pytest.mark.rocm(max_compiles=0)

        @pytest.fixture(scope="module")
        def shared():
            return ortrocm.InferenceSession("model.onnx")

        def test_cold():
            with ortrocm.InferenceSession("model.onnx") as session:
                session.run(None, mebibytes(1))

        def test_warm(shared): shared.run(None, mebibytes(1))

        @pytest.mark.rocm(max_compiles=1)
        def test_allowed(shared): shared.run(None, mebibytes(8))

        def test_same_shape(shared): shared.run(None, mebibytes(8))
        def test_new_shape(shared): shared.run(None, mebibytes(32))
    """
    driver.skip_arithmetic = 1
    found, output = suite(code, imports=MODELS)
    failed = [name for name, outcome in found.items() if outcome != "PASSED"]
    assert (len(found), failed) == (5, ["cold", "new_shape"]), output
    assert "MIGraphX compiled 1 program(s) for the test, and max_compiles is 0." in output


@builds("rocm")
@host("radeon")
def test_a_budget_that_cannot_be_checked_does_not_pass(suite):
    code = """
        @pytest.mark.rocm(max_memory="1GiB")
        def test_memory(): ortrocm.InferenceSession(chain())

        @pytest.mark.rocm(max_compiles=0)
        def test_compiles(): ortrocm.InferenceSession(chain())

        @pytest.mark.rocm
        def test_neither(): ortrocm.InferenceSession(chain())
    """
    found, output = suite(code, imports=MODELS, ORTROCM_CACHE_DIR="off", **NO_GUARD)
    assert found == {"memory": "FAILED", "compiles": "FAILED", "neither": "PASSED"}
    assert "max_memory cannot be checked" in output


@host("no_gpu")
def test_a_wrong_budget_is_an_error_on_any_machine(suite):
    mistakes = {
        '"2GiB"': "takes only the keywords max_memory and max_compiles",
        'max_mem="2GiB"': "takes only the keywords max_memory and max_compiles",
        'max_memory="2 cups"': "max_memory='2 cups' is not a memory size",
        'max_memory="50%"': "max_memory='50%' must be a size",
        'max_memory="auto"': "max_memory='auto' must be a size",
        "max_compiles=-1": "max_compiles=-1 must be a whole number",
        "max_compiles=True": "max_compiles=True must be a whole number",
    }
    code = (f"@pytest.mark.rocm({text})\ndef test_{n}(): pass\n" for n, text in enumerate(mistakes))
    found, output = suite("".join(code))
    assert list(found.values()) == ["ERROR"] * len(mistakes)
    assert [message for message in mistakes.values() if message not in output] == []


NAME = "a|b ``c` <img src=x> **d** [e](f) \\| @g &amp;"
REPORTED = f"""
    @pytest.mark.rocm
    @pytest.mark.parametrize("name", [{NAME!r}])
    def test_gpu(name): ortrocm.InferenceSession(chain(256)).run(None, mebibytes(1))

    @pytest.mark.rocm(max_memory="1MiB")
    def test_over(): ortrocm.InferenceSession(chain(512, 4, 1))

    def test_cpu(rocm_strict):
        ortrocm.InferenceSession(chain(), providers=["CPUExecutionProvider"])

    @pytest.mark.rocm
    def test_skipped(): pytest.skip()

    def test_plain(): pass
"""


@builds("migraphx")
@host("radeon")
@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_reports_have_each_marked_test_once(suite, tmp_path, workers):
    page = tmp_path / "summary.md"
    page.write_text("An earlier command's line")
    options = (workers, "--junitxml=junit.xml")
    _, output = suite(REPORTED, *options, imports=MODELS, GITHUB_STEP_SUMMARY=str(page))

    gpu = "GPU 0 (AMD Radeon RX 6800 XT, 0000:03:00.0)"
    name = "test_gpu[" + NAME.replace("\\", "\\\\") + "]"  # pytest doubles the backslash
    found = properties(tmp_path / "junit.xml")
    assert [key for key, _ in found[name]] == ["rocm_gpu", "rocm_peak_memory", "rocm_compiles"]
    (_, where), (_, peak), (_, compiles) = found[name]
    assert (where, compiles, int(peak) > 2 * MIB) == (gpu, "1", True)
    assert [value for _, value in found["test_cpu"]] == ["none", "0", "0"]
    assert found["test_plain"] == []

    assert page.read_text().startswith("An earlier command's line\n")
    assert table(page.read_text()) == [
        ["test_user.py::test_over", "failed", gpu, ANY, "1"],
        [f"test_user.py::{name}", "passed", gpu, format_size(int(peak)), "1"],
        ["test_user.py::test_cpu", "passed", "none", "0 B", "0"],
        ["test_user.py::test_skipped", "skipped", "none", "0 B", "0"],
    ]
    _, _, idle = output.partition("Nothing ran on the GPU in 1 test(s)")
    assert "test_user.py::test_cpu\n" in idle


@host("radeon")
def test_a_summary_that_cannot_be_written_is_said_and_fails_nothing(suite, tmp_path):
    code = "@pytest.mark.rocm\ndef test_a(): pass"
    _, output = suite(code, GITHUB_STEP_SUMMARY=str(tmp_path / "absent/summary.md"))
    assert "Cannot write the GPU table to GITHUB_STEP_SUMMARY" in output
    assert "1 passed" in output


def test_a_long_table_keeps_its_failures_and_stays_under_githubs_limit():
    rows = [summary.Row(f"test_{n:099}", "passed", "none", n, 0) for n in range(20_000)]
    text = summary.markdown([*rows, summary.Row("last\nline", "failed", "none", 0, 0)])
    assert len(text.encode()) < MIB
    shown = [line for line in text.splitlines() if line.startswith("| `")]
    assert "last\\nline" in shown[0]
    assert f"{20_001 - len(shown)} more" in text
