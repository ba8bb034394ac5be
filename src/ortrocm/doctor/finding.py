"""What the doctor reports."""

from dataclasses import dataclass

from ortrocm.hardware.device import Device

ERROR = "error"  # a session would not run on the GPU, or would answer wrongly
WARNING = "warning"


@dataclass(frozen=True)
class Finding:
    check: str
    severity: str
    cause: str
    fix: str  # commands, one to a line; a line that starts with # explains


@dataclass(frozen=True)
class Session:
    onnxruntime: str
    provider: str
    device: Device | None  # None if it is not AMD's


@dataclass(frozen=True)
class Answers:
    """How the user's model answers on the GPU, as `ortrocm verify` would say it."""

    verdict: str
    reason: str


@dataclass(frozen=True)
class Diagnosis:
    session: Session | None  # None if it did not reach a GPU
    nodes: dict[str, int] | None  # of the user's model, per provider
    findings: list[Finding]
    answers: Answers | None = None

    @property
    def ok(self) -> bool:
        return all(finding.severity != ERROR for finding in self.findings)


def lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))
