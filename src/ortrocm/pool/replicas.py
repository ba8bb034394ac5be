"""Makes a pool's sessions: at once, or for a GPU that is full, when it has room."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ortrocm import settings
from ortrocm.errors import OutOfMemoryError
from ortrocm.providers.options import normalised
from ortrocm.session import session_class
from ortrocm.sharing.admission import candidates

log = logging.getLogger(__package__)


@dataclass
class Replica:
    """The model on one GPU. It has a session, or else the means to make one."""

    device: Any
    require_gpu: bool  # as the pool's user has set it
    session: Any = None
    make: Callable[..., Any] | None = None

    def opened(self) -> Any:
        if self.make and not self.session:
            self.adopt(self.make(device=self.device))
        return self.session

    def adopt(self, session: Any) -> None:
        """It had to start on its GPU, but may leave if MIGraphX fails, so that requests succeed."""
        self.session, session._stays_on_gpu = session, self.require_gpu


def open_replicas(
    model: Any, options: Any, keywords: dict[str, Any], devices: Iterable[Any] | None
) -> list[Replica]:
    """Raises OutOfMemoryError only if no GPU has room."""
    chosen: list[Any] = [gpu.device for gpu in candidates()] if devices is None else list(devices)
    if not chosen and devices is not None:
        raise ValueError("devices is empty. Name a GPU, or pass None for all of them.")
    if len(chosen) > 1 and any(map(settings.is_cpu, chosen)):
        raise ValueError('A pool runs on GPUs or on the CPU. Pass devices=["cpu"], or only GPUs.')
    if devices is None and settings.cpu_setting(None):
        chosen = []
    session_type = session_class(required=True)
    if devices is None and len(chosen) > 1:
        _remark_on_device_settings(keywords["providers"], keywords["provider_options"])

    asked = settings.Keywords(require_gpu=keywords.get("require_gpu"))
    required = settings.session_settings(asked, {}).require_gpu
    replicas: list[Replica] = []
    with contextlib.ExitStack() as on_failure:
        for position, device in enumerate(chosen or [None], 1):
            try:
                session = session_type(model, options, device=device, **keywords)
            except OutOfMemoryError as error:
                if position >= len(chosen) and not any(each.session for each in replicas):
                    raise
                log.warning("The pool goes on without a GPU until it has room. %s", str(error))
                replicas.append(Replica(device, required))
            else:
                replicas.append(Replica(device, required))
                replicas[-1].adopt(on_failure.enter_context(session))
                if not session.plan.device:  # one session on the CPU is enough
                    break
            keywords = {**keywords, "require_gpu": True}  # the CPU would only take work from GPUs
        if waiting := [replica for replica in replicas if not replica.session]:
            from ortrocm.session.same_model import SameModel  # it needs ONNX Runtime

            keywords["reserve_timeout"] = 0  # a request will be waiting, which others could serve
            make = functools.partial(SameModel(model, options).session, **keywords)
            for replica in waiting:
                replica.make = make
        on_failure.pop_all()
    return replicas


def _remark_on_device_settings(providers: Any, provider_options: Any) -> None:
    options = {
        k: v for each in normalised(providers, provider_options).values() for k, v in each.items()
    }
    wanted = settings.session_settings(settings.Keywords(memory_limit="none"), options)
    if wanted.names_device:
        log.warning(
            "%s does not apply to a pool, which takes every GPU. Pass devices=[...] for fewer.",
            wanted.device_setting,
        )
