"""Finds out whether a session would reach the GPU, and if not, why.

Vendor code runs only in child processes, so a crash or a hang there is one more finding.
"""

from dataclasses import dataclass, replace

from ortrocm.doctor import access, distributions, linkage, masks, sources, targets, trial
from ortrocm.doctor.finding import ERROR, WARNING, Finding
from ortrocm.hardware.topology import read_topology


@dataclass(frozen=True)
class Diagnosis:
    session: trial.Session | None  # None if it did not reach a GPU
    nodes: dict[str, int] | None  # of the user's model, per provider
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.severity != ERROR for finding in self.findings)


def diagnose(model: str | None = None) -> Diagnosis:
    topology = read_topology()
    outcome = trial.try_session()
    session = outcome if isinstance(outcome, trial.Session) else None
    findings = distributions.check()
    if session is None:
        findings += linkage.check()
    if session is None or session.device:  # otherwise it ran on another vendor's GPU
        findings += [*access.check(topology), *masks.check(topology)]
    if session:  # whatever was found, it has not stopped a session
        findings = [replace(finding, severity=WARNING) for finding in findings]
    findings += [*targets.check(topology, session.device if session else None), *sources.check()]

    nodes = None
    if isinstance(outcome, trial.Failure):
        if outcome.abnormal or all(finding.severity != ERROR for finding in findings):
            findings.append(outcome.finding)
    elif model:
        nodes, about_model = trial.try_model(model)
        findings += about_model
    return Diagnosis(session, nodes, sorted(findings, key=lambda f: f.severity != ERROR))
