"""What a check reports."""

from dataclasses import dataclass

ERROR = "error"  # a session would not run on the GPU
WARNING = "warning"


@dataclass(frozen=True)
class Finding:
    check: str
    severity: str
    cause: str
    fix: str  # commands, one to a line; a line that starts with # explains


def lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))
