"""The order of the checks, and which of their findings are worth a user's time."""

from dataclasses import replace

from ortrocm import installation
from ortrocm.doctor import (
    access,
    apus,
    cache,
    child,
    distributions,
    linkage,
    masks,
    placement,
    sources,
    targets,
    trial,
)
from ortrocm.doctor import model as model_check
from ortrocm.doctor.finding import ERROR, WARNING, Diagnosis, Finding, lines
from ortrocm.hardware.topology import Topology, read_topology


def examine(model: str | None, progress: child.Progress) -> Diagnosis:
    topology = read_topology()
    result = trial.run()
    session = trial.session_of(result)
    if not session:
        return Diagnosis(None, None, _errors_first(_why_not(result, topology)))

    findings = distributions.check()
    if session.device:  # otherwise it ran on another vendor's GPU
        findings += [*access.check(topology), *masks.check(topology)]
    findings = [replace(each, severity=WARNING) for each in findings]  # they stopped no session
    findings += [*targets.check(topology, session.device, ran=True), *sources.check()]
    findings += apus.check(topology)
    findings += cache.check() if placement.is_migraphx(session.provider) else []
    nodes, answers, about_model = model_check.check(model, progress) if model else (None, None, [])
    return Diagnosis(session, nodes, _errors_first([*findings, *about_model]), answers)


def _why_not(result: child.Result, topology: Topology) -> list[Finding]:
    """At most one finding changes the installation, so that no two fixes undo each other."""
    of_host = [*access.check(topology), *masks.check(topology)]
    of_wheel = distributions.check()
    if installation.package_folder() and not trial.imported(result):
        of_wheel = _quoting(of_wheel, f"Importing it {result.problem}")
        return [*(of_wheel or [trial.explain(result)]), *of_host]
    if access.lists_no_gpu(topology):  # nothing that could be installed would help
        return of_host
    if of_installation := of_wheel or linkage.check():
        return [*of_installation, *of_host]

    of_kernels = targets.check(topology, trial.device_of(result), ran=False)
    if any(finding.severity == ERROR for finding in of_kernels):
        of_kernels = _quoting(of_kernels, f"A trial session {result.problem}")
    findings = [*of_host, *of_kernels]
    if all(finding.severity != ERROR for finding in findings):
        findings.append(trial.explain(result))
    return [*findings, *sources.check()]


def _quoting(findings: list[Finding], seen: str) -> list[Finding]:
    return [replace(finding, cause=lines(finding.cause, seen)) for finding in findings]


def _errors_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != ERROR)
