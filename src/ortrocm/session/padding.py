"""Joins the padder to a session: whether it may pad at all, and how a padded run is made."""

import functools
import logging
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortrocm import _native
from ortrocm.loading import reloadable
from ortrocm.loading.gpu_owner import GpuOwner
from ortrocm.loading.loaded_model import STALE, LoadedModel
from ortrocm.loading.owner import Attempt
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.request import Run
from ortrocm.model.source import ModelChanged
from ortrocm.ort import c_api, session_options
from ortrocm.providers.options import is_on
from ortrocm.shapes.choice import Prices
from ortrocm.shapes.chunks import Chunk, Feed, PaddingDiffered, PaddingFailed, Shapes
from ortrocm.shapes.padder import Padder
from ortrocm.shapes.proof import Proof, prove
from ortrocm.text import printable
from ortrocm.verification.check import Reshaped

log = logging.getLogger(__name__)

# These are about MiniLM's on MIGraphX 7.1, and stand in until a session has measured its own.
_USUAL = Prices(compile=30, load=1.5)
# A program also costs memory, room on the disk and a check, however fast it compiles.
_CHEAPEST_COMPILE = 10
_CALIBRATED = {"int8_enable", "fp8_enable"}
# With these AMD's plugin pads by itself (src/migraphx/mgx_ep.cc at a2ea3b2).
_PLUGINS_OWN = ("max_dynamic_batch", "compile_batches", "static_pad_")


def padder_for(recipe: Recipe, inputs: Sequence[Any], *, wanted: bool) -> Padder | None:
    """None if there is never more than one program. `inputs` are as the session reports them."""
    is_fixed = all(isinstance(size, int) for each in inputs for size in each.shape or [None])
    if is_fixed or not recipe.managed[0].compiles_for_each_shape:
        return None
    declared = {each.name: each.shape for each in inputs}
    padder = Padder(functools.partial(_prove, recipe, declared))
    if obstacle := _obstacle(recipe) if wanted else "pad is off":
        padder.proof = Proof(obstacle=obstacle)
    return padder


def plan_line(padder: Padder) -> str:
    state = padder.proof or "the first is compiled exactly, and later ones may be padded"
    return f"shapes: {printable(str(state))}"


def _switches(recipe: Recipe) -> set[str]:
    """What is turned on, by a provider option in either spelling, a config entry or a variable."""
    name = recipe.managed[0].name
    given = list(recipe.providers[name].items())
    for variable, setting in recipe.variables.items():
        given.append((os.fsdecode(variable).lower().removeprefix("ort_"), os.fsdecode(setting)))
    for key in () if c_api.obstacle() else session_options.config_keys(recipe.options):
        value = c_api.config_entry(recipe.options, key) or ""
        given.append((key.removeprefix(f"ep.{name.lower()}."), value))
    return {key.removeprefix("migraphx_") for key, value in given if is_on(value)}


def _obstacle(recipe: Recipe) -> str | None:
    switches = _switches(recipe)
    if switches & _CALIBRATED:
        return "int8 and fp8 programs are calibrated on their inputs"
    if own := sorted(name for name in switches if name.startswith(_PLUGINS_OWN)):
        return f"the provider's own {own[0]} is set"
    if recipe.options.use_deterministic_compute:
        return "use_deterministic_compute is set, and an answer's last bits depend on its program"
    return None


def _prove(recipe: Recipe, declared: Mapping[str, Sequence[Any]]) -> Proof:
    """A padded run that fails can cost the loaded model, so that must be able to come back."""
    half = "fp16_enable" in _switches(recipe)
    try:
        if obstacle := reloadable.unload_obstacle(recipe, None):
            proof = Proof(obstacle=f"a padded run could not be repeated, since {obstacle}")
        else:
            with recipe.source.again() as (model, _):
                proof = _prove_on(model, half=half, declared=declared)
    except (ModelChanged, OSError) as error:
        proof = Proof(obstacle=f"its graph cannot be read again: {getattr(error, 'reason', error)}")
    if recipe.cache and proof.axes and not proof.refusals:
        recipe.cache.compiler.expects_few_shapes = True
    log.debug("For %s, ortrocm %s", recipe.source.label, proof)
    return proof


def _prove_on(model: str | bytes, **keywords: Any) -> Proof:
    if isinstance(model, bytes):
        return prove(model, **keywords)
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return prove(content, **keywords)


class NextSteps:
    """What lies behind the padder, for one run.

    `call` is that of the session's Lifecycle, and `run` is Steps.run_behind_padder.
    """

    def __init__(self, owner: GpuOwner, call: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.owner, self.call, self._run = owner, call, functools.partial(run, owner)
        self._has_cut = False  # While a program compiles, the CPU may answer every chunk.
        self._has_differed = False

    def is_loaded(self, shapes: Shapes) -> bool:
        """For a model in several pieces, this goes by those that read the feed."""
        programs = model.programs if (model := self.owner.model) else None
        for variant in programs.loaded() if programs else ():
            fits = [shapes[name] == shape for name, shape in variant.shapes if name in shapes]
            if fits and all(fits):
                return True
        return False

    def prices(self) -> Prices:
        if not (compiler := self.owner.compiler):
            return Prices(_USUAL.compile, _USUAL.compile)
        spent = compiler.compiles
        compiling = spent.seconds / spent.count if spent.count else _USUAL.compile
        compiling = max(compiling, _CHEAPEST_COMPILE)
        if not (compiler.settings.folder and compiler.may_store) or spent.not_stored:
            return Prices(compiling, compiling)
        return Prices(compiling, spent.load_seconds / spent.loads if spent.loads else _USUAL.load)

    def run_exact(self, output_names: Any, feed: Feed, run_options: Any) -> Any:
        run = Run(LoadedModel.run, output_names, feed, run_options, is_doubted=self._has_differed)
        return self._run(self.call, run)

    def run_chunk(self, chunk: Chunk, run_options: Any) -> Any:
        def cut(outputs: Any) -> Any:
            self._has_cut = True
            return chunk.cut(outputs)

        call = functools.partial(self.call, functools.partial(self._once, run_options))
        unpadded, padded = (
            Run(LoadedModel.run, chunk.output_names, feed, run_options)
            for feed in (chunk.unpadded, chunk.padded())
        )
        try:
            return self._run(call, unpadded, Reshaped(padded, cut, chunk.padded_axes))
        except PaddingDiffered:
            self._has_differed = True
            raise

    def count_padded_run(self) -> None:
        if self._has_cut and (compiler := self.owner.compiler):
            compiler.compiles.padded_runs += 1
            compiler.compiles.publish_soon()

    def _once(
        self,
        run_options: Any,
        model: LoadedModel,
        exclusive: bool,
        attempt: Attempt[Any],
        *arguments: Any,
    ) -> Any:
        """The exact shape may fit where this does not, so it evicts nothing and is not repeated."""
        if model.account is not self.owner.account:
            raise PaddingFailed("the session's providers have changed")
        try:
            return attempt(model, exclusive, *arguments, evicts=False)
        except STALE:
            raise
        except Exception as error:
            if (run_options is not None and run_options.terminate) or not _is_the_runs_own(error):
                raise
            is_short = self.owner.shortage_in(model, error)  # It retires a model that is unsound.
            raise PaddingFailed("it is short of memory" if is_short else "it fails") from error


def _is_the_runs_own(error: Exception) -> bool:
    """As against another thread's shortage, or what a signal handler has raised."""
    if isinstance(error, _native.Untrusted):
        return error.refused
    return type(error) is RuntimeError or type(error).__module__.startswith("onnxruntime")
