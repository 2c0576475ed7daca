"""Makes `ray.util.multiprocessing.Pool`, and so joblib, work on a cluster that scales from zero.

A pool's actors ask for no resources, and it refuses to start more of them than the cluster has CPUs
now. Left alone, they would launch no node, and would all run on the head.
"""

import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import CPU
from roost.sdk.api.actors import ActorClass
from roost.sdk.api.cluster import cluster_resources, nodes
from roost.sdk.api.placement_groups import placement_group, remove_placement_group
from roost.sdk.api.scheduling import capturing_group_id

POOL_MODULE = "ray.util.multiprocessing.pool"
JOBLIB_MODULE = "ray.util.joblib.ray_backend"
_PLACING_OPTIONS = ("label_selector", "placement_group", "scheduling_strategy")
_POLL_S = 0.1

# How many CPUs the pool that is being made needs, if one is. A pool joins its cluster and
# counts the CPUs in one step, so it is that count, in the adapter, which launches them.
wanted_cpus: ContextVar[int | None] = ContextVar("wanted_cpus", default=None)


def grow_to(cpus: int) -> None:
    """Wait until the cluster has this many CPUs. `roost why` has the reason meanwhile.

    Groups of one CPU ask for them, as `request_resources` would replace the job's own request.
    """
    groups = [placement_group([{CPU: 1}]) for _ in range(cpus)]
    try:
        while cluster_resources().get(CPU, 0) < cpus:
            time.sleep(_POLL_S)
    finally:
        for group in groups:
            remove_placement_group(group)


class SpreadActorClass:
    """Stands for the class of a pool's actors, and spreads them over the nodes that have CPUs."""

    def __init__(self, actor_class: ActorClass[Any]) -> None:
        self._actor_class = actor_class

    def options(self, **given: Any) -> ActorClass[Any]:
        """Return the class with a pool's `ray_remote_args`, which may place the actors instead."""
        if not (capturing_group_id() or any(map(given.get, _PLACING_OPTIONS))):
            given["scheduling_strategy"] = "SPREAD"
            heads = [n["NodeID"] for n in nodes() if n["IsHead"] and not n["Resources"].get(CPU)]
            # Such a head may be the only node with the GPU or custom resource that is asked for.
            if heads and not given.keys() & {"num_gpus", "resources"}:
                given["label_selector"] = {NODE_ID_LABEL: f"!in({','.join(heads)})"}
        return self._actor_class.options(**given)


class PoolLoader(SourceFileLoader):
    """Loads the pool's module, and then has a pool ask for its CPUs and spread its actors."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["PoolActor"] = SpreadActorClass(module.PoolActor)
        module.Pool.__init__ = _wanting_cpus(module.Pool.__init__, _cpus_for_pool)


class JoblibLoader(SourceFileLoader):
    """Loads joblib's backend, and then has it ask for one CPU before it counts them."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        backend = module.RayBackend
        for name in ("configure", "effective_n_jobs"):
            setattr(backend, name, _wanting_cpus(getattr(backend, name), lambda *_, **__: 1))


def _cpus_for_pool(pool: object, processes: int | None = None, *_: object, **__: object) -> int:
    return 1 if processes is None else processes


def _wanting_cpus(method: Callable[..., Any], count: Callable[..., int]) -> Callable[..., Any]:
    """Wrap a method so that it runs with `wanted_cpus` set to what `count` gives for its call."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = wanted_cpus.set(count(*args, **kwargs))
        try:
            return method(*args, **kwargs)
        finally:
            wanted_cpus.reset(token)

    return wrapper
