"""The blocks of code in the docs on sharing, each by the heading above it."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]*)$|^```(\w+)\n(.*?)^```$", re.M | re.S)


def recipes(pages=("multi-gpu.md", "metrics.md")):
    for page in pages:
        for match in _HEADING_OR_BLOCK.finditer((DOCS / page).read_text()):
            if match[1]:
                heading = match[1]
            elif match[2] != "text":
                yield heading, match[3]


def recipe(heading):
    (code,) = (code for above, code in recipes() if above == heading)
    return code
