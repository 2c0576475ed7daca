"""Internal. The actor that stands for one deployed version of an application.

The driver that deploys makes it, as a detached actor, and it makes the replicas. That has two uses:

- Replicas inherit that driver's modules, runtime environment and namespace, after it has gone too.
- The cluster keeps a detached actor's arguments in Redis. So the living releases are a lasting
  record of what is to run, and the controller needs no store of its own.
"""

import asyncio
import contextlib
import functools
from typing import Any, NamedTuple

import roost
from roost import ObjectRef
from roost._pickled import pickled_as
from roost.actor import ActorClass, ActorHandle
from roost.core.model.labels import NODE_ID_LABEL
from roost.exceptions import RayError
from roost.protocol import Reason
from roost.serve._build import Built, Plan, build_import
from roost.serve._head import UNLIMITED_CONCURRENCY, on_head
from roost.serve._names import ReleaseName, ReplicaName, import_name
from roost.serve._records import DeploymentId, Import
from roost.serve._settings import FAILED_CHECKS
from roost.util import get_placement_group, placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy


class ImportFailed(Exception):
    """Its text is all that the user is to see."""


class Outcome(NamedTuple):
    """Neither is set while it rolls out."""

    complete: bool = False
    failure: str = ""


class Header(NamedTuple):
    route_prefix: str | None
    imported: bool
    # None if this actor has restarted, and so forgotten it.
    outcome: Outcome | None
    # The date of the release. Its serial, which must never go back, can run ahead of the clock.
    deployed_s: float


@pickled_as("ServeRelease")
class ServeRelease:
    def __init__(
        self,
        name: ReleaseName,
        route_prefix: str | None,
        source: Built | Import,
        failure: str,
        deployed_s: float | None = None,
    ) -> None:
        """`failure` is one that the driver has found. A stored release may lack `deployed_s`."""
        self._deployed_s = name.serial / 1e9 if deployed_s is None else deployed_s
        self._name = name
        self._route_prefix = route_prefix
        self._source = source
        self._outcome: Outcome | None = Outcome(failure=failure)
        if roost.get_runtime_context().was_current_actor_reconstructed and not failure:
            self._outcome = None
        self._import: ObjectRef[Built | str] | None = None
        self._building: asyncio.Task[Built] | None = None

    async def header(self) -> Header:
        imported = isinstance(self._source, Import)
        return Header(self._route_prefix, imported, self._outcome, self._deployed_s)

    async def record(self, outcome: Outcome) -> None:
        self._outcome = outcome

    async def plans(self) -> tuple[str, dict[str, Plan]]:
        """With the name of the ingress. It raises what the import did."""
        built = await self._built()
        return built.ingress, built.plans

    async def why(self) -> Reason | None:
        return await asyncio.to_thread(roost.why, self._import) if self._import else None

    async def start_replica(self, name: ReplicaName, avoids: frozenset[str]) -> ActorHandle[Any]:
        return await asyncio.to_thread(_start_replica, await self._built(), name, avoids)

    async def _built(self) -> Built:
        if isinstance(self._source, Built):
            return self._source
        self._building = self._building or asyncio.create_task(self._build(self._source))
        return await asyncio.shield(self._building)

    async def _build(self, source: Import) -> Built:
        task = roost.remote(build_import).options(
            name=import_name(self._name.app, source.overrides),
            runtime_env=source.runtime_env,
            max_calls=1,
            **await asyncio.to_thread(on_head),
        )
        self._import = ref = task.remote(source, self._name.app)
        try:
            built: Built | str = await ref
        except RayError as error:
            built = str(error)
        if isinstance(built, str):
            raise ImportFailed(f"{source.import_path} could not be built: {built}")
        return built


def _start_replica(built: Built, name: ReplicaName, avoids: frozenset[str]) -> ActorHandle[Any]:
    """Safe to repeat. It is detached, since a later release may keep it."""
    plan, code = built.plans[name.deployment.name], built.code[name.deployment.name]
    chosen = dict(plan.settings.ray_actor_options)
    if avoids:
        elsewhere = {NODE_ID_LABEL: f"!in({','.join(sorted(avoids))})"}
        chosen["label_selector"] = chosen.get("label_selector", {}) | elsewhere
    if plan.settings.placement_group_bundles:
        chosen["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
            _group_for(name, plan), 0, placement_group_capture_child_tasks=True
        )
    replicas = _replica_class(name.deployment).options(
        name=str(name),
        get_if_exists=True,
        lifetime="detached",
        max_concurrency=UNLIMITED_CONCURRENCY,
        runtime_env=code.runtime_env,
        **chosen,
    )
    first_check_s = FAILED_CHECKS * plan.settings.health_check_timeout_s
    return replicas.remote(
        name, code.target, code.arguments, plan.tuning, plan.resources, first_check_s
    )


def _group_for(name: ReplicaName, plan: Plan) -> Any:
    with contextlib.suppress(ValueError):
        return get_placement_group(name.group)
    return placement_group(
        plan.settings.placement_group_bundles or [],
        plan.settings.placement_group_strategy or "PACK",
        name.group,
        lifetime="detached",
        bundle_label_selector=plan.settings.bundle_selectors(),
        priority=plan.settings.ray_actor_options.get("priority"),
    )


@functools.cache
def _replica_class(deployment: DeploymentId) -> ActorClass[Any]:
    """The cluster shows an actor under the name of its class."""
    from roost.serve._replica import Replica

    made: ActorClass[Any] = roost.remote(type(str(deployment), (Replica,), {}))
    return made
