"""The reference lists the whole interface and no more, and the docs' links lead somewhere."""

import dataclasses
import inspect
import re
from pathlib import Path

import onnxruntime
import pytest

import ortrocm
from ortrocm import cli, variables

TOP = Path(__file__).parent.parent
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]
REFERENCE = (TOP / "docs/reference.md").read_text()


def names_in(text):
    return set(re.findall(r"`(\w+)[`(]", text))


def line_of(name):
    (line,) = re.findall(rf"^\| \[?`{name}`.*", REFERENCE, re.MULTILINE)
    return line


def test_the_reference_lists_every_public_name():
    assert set(ortrocm.__all__) <= names_in(REFERENCE)


def test_the_reference_lists_every_variable_and_no_other():
    sources = "".join(path.read_text() for path in TOP.glob("src/**/*.py"))
    read = {variables.PREFIX + name for name in variables.NAMES}
    assert set(re.findall(r"ORTROCM_[A-Z_]+", REFERENCE)) == read
    assert set(re.findall(r"\bORTROCM_[A-Z_]+", sources)) <= read


@pytest.mark.parametrize(
    ("name", "base"), [("InferenceSession", onnxruntime.InferenceSession), ("SessionPool", object)]
)
def test_the_reference_lists_what_a_class_adds(name, base):
    kind = getattr(ortrocm, name)
    parameters = inspect.signature(kind).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    members = {each for each in set(dir(kind)) - set(dir(base)) if not each.startswith("_")}
    section = REFERENCE.split(f"## `{name}`")[1].split("\n## ")[0]
    assert keywords | members <= names_in(section)


@pytest.mark.parametrize(
    "name", ["CompileStats", "Device", "MemoryInfo", "MemoryUsage", "Plan", "Verification"]
)
def test_the_reference_lists_a_records_fields(name):
    fields = {field.name for field in dataclasses.fields(getattr(ortrocm, name))}
    assert {field for field in fields if not field.startswith("_")} <= names_in(line_of(name))


def test_the_reference_lists_every_command_and_flag(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            cli.main([*command, "--help"])
        return capsys.readouterr().out

    commands = re.findall(r"^    (\w+) ", help_of(), re.MULTILINE)
    assert commands
    for command in [[], *([name] for name in commands)]:
        usage = help_of(*command).split("\n\n")[0]
        listed = line_of(" ".join(["ortrocm", *command]))
        assert re.findall(r"--[a-z-]+", listed) == re.findall(r"--[a-z-]+", usage)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
