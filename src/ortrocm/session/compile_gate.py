"""The second step of a run on MIGraphX: is its program ready? If not, it waits or asks the CPU.

It waits here, outside the provider and any lease, so that the model's other runs go on. Where the
program cannot be told beforehand, the run waits inside the provider; see compiling/waiting.py.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnxruntime
from numpy import dtype, ndarray

from ortrocm import postponed_log
from ortrocm.compiling.cache_key import Uncacheable
from ortrocm.compiling.compile_cache import SessionCache
from ortrocm.compiling.job import Job
from ortrocm.compiling.tasks import Task, leave_to_a_thread
from ortrocm.loading import reloadable
from ortrocm.loading.cpu_session import FORBIDS_CPU, CpuUnavailable
from ortrocm.loading.gpu_owner import GpuOwner
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.request import Run
from ortrocm.ort import c_api
from ortrocm.session import run_async
from ortrocm.verification.check import AnswerCheck, Reshaped

log = logging.getLogger(__name__)

# While the CPU answers, no caller waits, and so nothing else would keep the queue short.
_MOST_QUEUED = 8
_ELEMENTS = {dtype("float32"): "float", dtype("float64"): "double"}

Shapes = dict[str, tuple[int, ...]]


class CompileGate:
    def __init__(self, recipe: Recipe, cache: SessionCache, *, cpu_wanted: bool) -> None:
        self._recipe, self._cache = recipe, cache
        self._why_it_waits = _cpu_obstacle(recipe) if cpu_wanted else None
        self._uses_cpu = cpu_wanted and not self._why_it_waits
        self._served: Shapes | None = None  # Those of the latest run, whose program is current.

    def notes(self) -> list[str]:
        """The lines for the plan."""
        lines = ["while compiling: the CPU answers"] * self._uses_cpu
        if self._why_it_waits:
            lines.append(f"while compiling: runs wait, because {self._why_it_waits}")
        if reason := self._cache.elsewhere.why_copied:
            lines.append(f"weights: a program has kept its own copy, because {reason}")
        return lines

    @contextlib.contextmanager
    def first_load(self) -> Iterator[None]:
        """A model with fixed shapes compiles as it loads. With the CPU at hand, that can wait."""
        self._cache.postpones = self._uses_cpu and not self._cache.source.writes_ep_context()
        try:
            with self._cache.compiler.patience.until(
                lambda: self._cache.postpones and self._can_come_back()
            ):
                yield
        finally:
            self._cache.postpones = False

    def has_just_served(self, run: Run) -> bool:
        return run.shapes == self._served

    def run(
        self,
        owner: GpuOwner,
        check: AnswerCheck,
        call: Callable[..., Any],
        run: Run,
        reshaped: Reshaped | None,
    ) -> Any:
        """`check` is the next step, and the arguments after it are those of its `run`."""
        on_gpu = reshaped.run if reshaped else run
        shapes = on_gpu.shapes
        if (shapes == self._served and owner.model) or not _has_only_tensors(on_gpu.feed):
            return check.run(call, run, reshaped)

        def on_the_gpu() -> Any:
            outputs = check.run(call, run, reshaped)
            self._served = shapes
            return outputs

        job = self._missing_job(owner, on_gpu)
        if self._uses_cpu and run.is_on_the_host:
            if not (job and self._is_left_to_a_child(owner, job)):
                outputs = self._unless_it_compiles(on_the_gpu, shapes)
                if outputs is not None:
                    return outputs
            # warm() waits, but outside the provider, where it holds up no other run.
            if not run.is_a_warm_up and (outputs := self._ask_the_cpu(owner, run)):
                return outputs
            job = self._missing_job(owner, on_gpu)
        if job and (task := self._start(owner, job)):
            self._wait(owner, task, run.options)
        return on_the_gpu()

    def _missing_job(self, owner: GpuOwner, run: Run) -> Job | None:
        """None if the program can be loaded, if it cannot be told, or if the feed is wrong."""
        forecast, model = self._cache.forecast, owner.model
        variant, sample = forecast.variant(run.shapes), forecast.sample
        programs = model and model.programs
        if not (variant and sample) or (programs and variant in programs.loaded()):
            return None
        if not _is_accepted(run, owner.attributes):
            return None
        try:
            job = sample.with_shapes(variant.shapes)
        except Uncacheable:
            return None
        is_known = job.key in self._cache.elsewhere.tasks
        return job if is_known or not self._cache.compiler.is_cached(job) else None

    def _start(self, owner: GpuOwner, job: Job) -> Task | None:
        elsewhere, model = self._cache.elsewhere, owner.model
        with model.leases if model else contextlib.nullcontext():
            programs = model.programs if model and not model.retired else None
            content = programs.content if programs else None
            # Another thread may just have shown a second piece, whose bytes these would then be.
            return elsewhere.start(job, content) if self._cache.forecast.sample else None

    def _is_left_to_a_child(self, owner: GpuOwner, job: Job) -> bool:
        """Whether a child has it to compile. With a full queue, a later run must ask again."""
        queued = [key for key, task in self._cache.elsewhere.tasks.copy().items() if not task.done]
        if job.key in queued or len(queued) >= _MOST_QUEUED:
            leave_to_a_thread()
            return True
        if task := self._start(owner, job):
            task.wait(time.sleep, lambda: True)  # One look starts it, and a thread does the rest.
        return bool(task and not task.done)

    def _unless_it_compiles(self, on_the_gpu: Callable[[], Any], shapes: Shapes) -> Any:
        """None if it does. Only the provider can show a model's first job."""
        leaves = functools.partial(self._can_come_back, shapes)
        with self._cache.compiler.patience.until(leaves) as way_out:
            try:
                return on_the_gpu()
            except Exception:
                if not way_out.taken:
                    raise
        return None

    def _wait(self, owner: GpuOwner, task: Task, run_options: Any) -> None:
        """After `terminate` or close() it just ends, and the next steps raise the usual error."""
        options = run_options if isinstance(run_options, onnxruntime.RunOptions) else None
        if not task.done:
            run_async.give_up_seat()
            task.wait(time.sleep, lambda: not owner.open or (options and options.terminate))

    def _ask_the_cpu(self, owner: GpuOwner, run: Run) -> Any:
        """None if it cannot answer."""
        postponed_log.flush()
        if not owner.open:
            return None
        try:
            owner.cpu.check_room()
            outputs = owner.cpu.run(run)
        except CpuUnavailable as reason:
            log.info("A run waits for its program, because %s", reason)
            return None
        compiles = self._cache.compiler.compiles
        compiles.cpu_runs += 1
        compiles.publish_soon()
        return outputs

    def _can_come_back(self, shapes: Shapes | None = None) -> bool:
        """Whether a child is at work on a program that a later run will know to be its own."""
        forecast, tasks = self._cache.forecast, self._cache.elsewhere.tasks
        if not (job := forecast.sample) or job.key not in tasks:
            return False
        return shapes is None or forecast.variant(shapes) == job.variant


def _cpu_obstacle(recipe: Recipe) -> str | None:
    """The model may have to be loaded again, and a second one must not differ from the first."""
    if c_api.config_entry(recipe.options, FORBIDS_CPU) == "1":
        return f"{FORBIDS_CPU} is set"
    return reloadable.second_model_obstacle(recipe)


def _has_only_tensors(feed: Mapping[str, Any]) -> bool:
    return isinstance(feed, Mapping) and all(
        isinstance(value, ndarray)
        or (isinstance(value, onnxruntime.OrtValue) and value.has_value() and value.is_tensor())
        for value in feed.values()
    )


def _is_accepted(run: Run, attributes: Mapping[str, Any]) -> bool:
    """Whether ONNX Runtime will take the feed's names, types, ranks and fixed sizes."""
    required = {each.name: each for each in attributes["_inputs_meta"]}
    declared = {each.name: each for each in attributes["_overridable_initializers"]} | required
    if not required.keys() <= run.feed.keys() <= declared.keys():
        return False
    for name, value in run.feed.items():
        wanted, shape = declared[name].shape, run.shapes[name]
        if _type_of(value) != declared[name].type or (wanted and len(wanted) != len(shape)):
            return False
        if any(isinstance(n, int) and n != size for n, size in zip(wanted, shape, strict=False)):
            return False
    return True


def _type_of(value: Any) -> str:
    if isinstance(value, ndarray):
        return f"tensor({_ELEMENTS.get(value.dtype, value.dtype.name)})"
    return str(value.data_type())
