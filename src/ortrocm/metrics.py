"""Prometheus metrics: `prometheus_client.REGISTRY.register(ortrocm.metrics.Collector())`."""

import logging
from collections.abc import Iterator

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "Metrics need ortrocm's [metrics] extra: pip install prometheus-client"
    ) from error

from ortrocm._native import Failure
from ortrocm.hardware.gauge import gauge_of, utilization
from ortrocm.hardware.topology import Node, read_topology
from ortrocm.loading.registry import cpu_fallbacks, open_sessions
from ortrocm.memory import out_of_memory
from ortrocm.sharing.claim import folded
from ortrocm.sharing.ledger import current_claims, current_models

__all__ = ["Collector"]

_log = logging.getLogger(__name__)

_GAUGES = {
    "gpu_info": "Names each physical GPU or partition.",
    "gpu_readable": "Whether the reading could be taken. If not, its series are absent.",
    "gpu_memory_total_bytes": "The memory that allocations draw on.",
    "gpu_memory_free_bytes": "The memory that is free.",
    "gpu_memory_used_bytes": "The memory that all programs use.",
    "gpu_utilization_ratio": "How busy the GPU is. A partition shows its whole card.",
    "gpu_claims": "The claims of ortrocm processes in the ledger.",
    "gpu_reserved_bytes": "The memory that those claims have booked.",
    "gpu_claims_held_bytes": "The memory that their sessions hold.",
    "denied_gpus": "GPUs of which the device cgroup lets nothing be read.",
    "ledger_readable": "Whether every claim could be read.",
    "model_held_bytes": "The GPU memory that a model of any process in the ledger holds.",
    "model_limit_bytes": "The lower of its own limit and its process's.",
    "model_loaded": "Whether it is on the GPU now.",
    "session_memory_held_bytes": "The GPU memory that a session of this process holds.",
    "session_memory_peak_bytes": "The most that it has held.",
    "session_memory_limit_bytes": "Its limit or the process's, else the most it could hold now.",
}
_MODEL_COUNTERS = {
    "model_shortages": "Times that it was refused memory, even if a second try succeeded.",
    "model_unloads": "Times that it was unloaded.",
    "model_compiles": "Times that MIGraphX compiled it.",
    "model_compile_seconds": "The length of those compiles that have ended.",
    "model_cache_loads": "Programs of it that were read from the compile cache.",
    "model_padded_runs": "Runs that the program of another shape served.",
    "model_cpu_runs": "Runs that the CPU answered while their program was not ready.",
}
_COUNTERS = {
    "out_of_memory_errors": ("OutOfMemoryErrors in this process.", out_of_memory.raised),
    "cpu_fallbacks": ("Sessions of this process that fell back on the CPU.", cpu_fallbacks),
}

_Sample = tuple[str, dict[str, str], float]


class Collector(registry.Collector):
    """Reads sysfs, the ledger and this process's sessions at each scrape. It never starts HIP."""

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {
            **{n: GaugeMetricFamily(f"ortrocm_{n}", doc) for n, doc in _GAUGES.items()},
            **{n: CounterMetricFamily(f"ortrocm_{n}", doc) for n, doc in _MODEL_COUNTERS.items()},
        }
        for name, labels, value in (*_host_samples(), *_model_samples(), *_session_samples()):
            suffix = "_total" if name in _MODEL_COUNTERS else ""
            families[name].add_sample(families[name].name + suffix, labels, value)
        yield from families.values()
        for name, (doc, tally) in _COUNTERS.items():
            yield CounterMetricFamily(f"ortrocm_{name}", doc, tally.count)


def _host_samples() -> Iterator[_Sample]:
    topology = read_topology()
    claims, problems = current_claims()
    yield "denied_gpus", {}, topology.denied
    yield "ledger_readable", {}, not problems
    for node in topology.nodes:
        yield from _gpu_samples(node)
        gpu = {"gpu": node.key}
        own = folded([claim for claim in claims if claim.gpu == node.key])
        yield "gpu_claims", gpu, len(own)
        yield "gpu_reserved_bytes", gpu, sum(claim.booked for claim in own)
        yield "gpu_claims_held_bytes", gpu, sum(claim.held for claim in own)


def _gpu_samples(node: Node) -> Iterator[_Sample]:
    gpu = {"gpu": node.key}
    yield "gpu_info", {**gpu, "uuid": node.uuid, "name": node.name, "arch": node.arch}, 1
    try:
        free, total = gauge_of(node).read()
    except Failure as failure:
        _log.info("Cannot read the memory of %s: %s", node.key, failure)
        yield "gpu_readable", {**gpu, "reading": "memory"}, 0
    else:
        yield "gpu_readable", {**gpu, "reading": "memory"}, 1
        yield "gpu_memory_total_bytes", gpu, total
        yield "gpu_memory_free_bytes", gpu, free
        yield "gpu_memory_used_bytes", gpu, total - free
    busy = utilization(node)
    yield "gpu_readable", {**gpu, "reading": "utilization"}, busy is not None
    if busy is not None:
        yield "gpu_utilization_ratio", gpu, busy


def _model_samples() -> Iterator[_Sample]:
    for model in current_models():
        row = model.row
        labels = {
            "gpu": model.gpu,
            "pid": str(model.pid),
            "pid_namespace": str(model.pid_namespace),  # containers use the same pids
            "program": model.program,
            "session": str(row.serial),
            "model": row.name,
        }
        values = {
            "model_held_bytes": model.held,
            "model_limit_bytes": model.limit,
            "model_loaded": row.loaded,
            "model_shortages": row.shortages,
            "model_unloads": row.unloads,
            "model_compiles": row.compiles,
            "model_compile_seconds": row.compile_milliseconds and row.compile_milliseconds / 1000,
            "model_cache_loads": row.loads,
            "model_padded_runs": row.padded_runs,
            "model_cpu_runs": row.cpu_runs,
        }
        yield from ((name, labels, value) for name, value in values.items() if value is not None)


def _session_samples() -> Iterator[_Sample]:
    for serial, session in open_sessions().items():
        account = session.account
        labels = {
            "gpu": account.admission.gpu.key,
            "session": str(serial),
            "model": session.model_name,
        }
        if account.guarded:
            usage = account.usage()
            yield "session_memory_held_bytes", labels, usage.held
            yield "session_memory_peak_bytes", labels, usage.peak
        if limit := account.limit_now():
            yield "session_memory_limit_bytes", labels, limit
