"""docs/troubleshooting.md quotes only what ortrocm says."""

import ast
import re
from pathlib import Path

import ortrocm
from ortrocm.doctor import releases

PAGE = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()


def texts():
    """Each string of the source but docstrings, with a NUL for each part that is filled in."""
    for path in Path(ortrocm.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "\0" for p in node.values)
            elif isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_each_quoted_message_is_in_the_source():
    source = list(texts())

    def is_said(message):
        pattern = re.compile(".+".join(map(re.escape, message.split("..."))), re.DOTALL)
        return any(map(pattern.search, source))

    quoted = re.findall(r"^\| `([^`]+)` \|", PAGE, re.MULTILINE)
    assert len(quoted) > 50
    assert [message for message in quoted if not is_said(message)] == []
    assert not is_said("This pool ... of lemonade")


def test_the_table_of_wheels_has_each_release():
    rows = re.findall(r"^\| ([\d., ]+) \| (.*) \| (.*) \|$", PAGE, re.MULTILINE)
    table = {rocm: rest for listed, *rest in rows for rocm in listed.split(", ")}
    assert table.keys() == {releases.dotted(wheel.rocm[:2]) for wheel in releases.WHEELS}
    for wheel in releases.WHEELS:
        names, pythons = table[releases.dotted(wheel.rocm[:2])]
        assert (wheel.name in names, wheel.pythons[0] in pythons) == (True, True)
