"""The actor that stands for one deployed version of an application.

The deploying driver creates it as a detached actor, and it creates the replicas when the controller
asks. That has two uses:

- Replicas inherit the driver's modules, runtime environment and namespace, even after the driver
  has gone.
- The cluster keeps a detached actor's arguments in Redis. So the live releases are a durable record
  of what is to run, and the controller needs no store of its own.
"""

import asyncio
import contextlib
import functools
from typing import Any, NamedTuple

import roost
from roost import ObjectRef
from roost._pickled import pickled_as
from roost.actor import ActorClass, ActorHandle
from roost.core.model.shapes import Strategy
from roost.exceptions import RayError
from roost.internal.types_pb2 import ActorSpec, GroupSpec
from roost.protocol import Reason
from roost.sdk.api.actors import with_spec_fields
from roost.sdk.api.placement_groups import create_group, parse_bundles
from roost.serve._common.actor_names import ReleaseName, ReplicaName, import_task_name
from roost.serve._common.head_placement import UNLIMITED_CONCURRENCY, head_options
from roost.serve._common.messages import DeploymentId, ImportSource
from roost.serve._deploying.build import BuiltApplication, DeploymentSpec, build_import
from roost.serve._deploying.settings import HEALTH_FAILURE_THRESHOLD
from roost.util import get_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy

# The most that a shape can say, which no node would reach.
_MAX_PER_NODE = 2**32 - 1


class ImportFailed(Exception):
    """An application could not be imported or built. The user is shown only the text."""


class ReleaseOutcome(NamedTuple):
    """How a release's rollout ended. Neither field is set while it goes on."""

    complete: bool = False
    failure: str = ""


class ReleaseHeader(NamedTuple):
    """What a release can say about itself at once, before it has been built."""

    route_prefix: str | None
    imported: bool
    # None if the actor has restarted, and so has forgotten the outcome.
    outcome: ReleaseOutcome | None
    # The Unix time of the release. The serial cannot stand in: it never goes back, so it can run
    # ahead of the clock.
    deployed_s: float


@pickled_as("ServeRelease")
class ServeRelease:
    """Keeps one version of an application for the controller, and creates its replicas.

    Stored handles list this actor's methods, so their names and parameters' order must stay.
    """

    def __init__(
        self,
        name: ReleaseName,
        route_prefix: str | None,
        source: BuiltApplication | ImportSource,
        failure: str,
        deployed_s: float | None = None,
    ) -> None:
        """`failure` is one that the driver has already found. A stored release may lack a date."""
        self._deployed_s = name.serial / 1e9 if deployed_s is None else deployed_s
        self._name = name
        self._route_prefix = route_prefix
        self._source = source
        self._outcome: ReleaseOutcome | None = ReleaseOutcome(failure=failure)
        if roost.get_runtime_context().was_current_actor_reconstructed and not failure:
            self._outcome = None
        self._import: ObjectRef[BuiltApplication | str] | None = None
        self._building: asyncio.Task[BuiltApplication] | None = None

    async def header(self) -> ReleaseHeader:
        imported = isinstance(self._source, ImportSource)
        return ReleaseHeader(self._route_prefix, imported, self._outcome, self._deployed_s)

    async def record(self, outcome: ReleaseOutcome) -> None:
        """Remember how the rollout ended, for a controller that starts later."""
        self._outcome = outcome

    async def plans(self) -> tuple[str, dict[str, DeploymentSpec]]:
        """Return the name of the ingress, and the specs by deployment. May raise ImportFailed."""
        built = await self._built()
        return built.ingress, built.specs

    async def why(self) -> Reason | None:
        """Return why the import's task waits, if it does."""
        return await asyncio.to_thread(roost.why, self._import) if self._import else None

    async def start_replica(
        self, name: ReplicaName, avoided_nodes: frozenset[str]
    ) -> ActorHandle[Any]:
        """Create a replica.

        `avoided_nodes` is unused. The log stores each release's handle with its methods'
        parameters, so a call to a release from before an upgrade must still pass it.
        """
        return await asyncio.to_thread(_start_replica, await self._built(), name)

    async def _built(self) -> BuiltApplication:
        """Return the built application. All callers share one import, which none can cancel."""
        if isinstance(self._source, BuiltApplication):
            return self._source
        self._building = self._building or asyncio.create_task(self._build(self._source))
        return await asyncio.shield(self._building)

    async def _build(self, source: ImportSource) -> BuiltApplication:
        """Import and build the application, in a task on the head that has its environment."""
        task = roost.remote(build_import).options(
            name=import_task_name(self._name.app, source.overrides),
            runtime_env=source.runtime_env,
            max_calls=1,
            **await asyncio.to_thread(head_options),
        )
        self._import = ref = task.remote(source, self._name.app)
        try:
            built: BuiltApplication | str = await ref
        except RayError as error:
            built = str(error)
        if isinstance(built, str):
            raise ImportFailed(f"{source.import_path} could not be built: {built}")
        return built


def _start_replica(built: BuiltApplication, name: ReplicaName) -> ActorHandle[Any]:
    """Create a replica's actor and group, or return the actor if an earlier call has done so.

    Both are detached, since a later release may keep the replica.
    """
    spec, code = built.specs[name.deployment.name], built.code[name.deployment.name]
    options = dict(spec.settings.ray_actor_options)
    fields = ActorSpec(replaceable=True)
    if per_node := spec.settings.max_replicas_per_node:
        # Each version has a count of its own, so that an update needs no more nodes.
        fields.shape.limit_key = f"{name.deployment}#{name.version}"
        fields.shape.per_node = min(per_node, _MAX_PER_NODE)
    if spec.settings.placement_group_bundles:
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
            _get_or_create_group(name, spec), 0, placement_group_capture_child_tasks=True
        )
    replicas = with_spec_fields(_replica_class(name.deployment), fields).options(
        name=str(name),
        preemptible=False,
        get_if_exists=True,
        lifetime="detached",
        max_concurrency=UNLIMITED_CONCURRENCY,
        runtime_env=code.runtime_env,
        **options,
    )
    first_check_timeout_s = HEALTH_FAILURE_THRESHOLD * spec.settings.health_check_timeout_s
    return replicas.remote(
        name, code.target, code.arguments, spec.live_config, spec.resources, first_check_timeout_s
    )


def _get_or_create_group(name: ReplicaName, spec: DeploymentSpec) -> Any:
    with contextlib.suppress(ValueError):
        return get_placement_group(name.group)
    settings = spec.settings
    strategy = settings.placement_group_strategy or Strategy.PACK
    return create_group(
        GroupSpec(name=name.group, strategy=strategy, replaceable=True),
        parse_bundles(settings.placement_group_bundles or [], settings.bundle_selectors()),
        detached=True,
        priority=settings.ray_actor_options.get("priority"),
    )


@functools.cache
def _replica_class(deployment: DeploymentId) -> ActorClass[Any]:
    """Return a replica class named after the deployment, as an actor is listed by its class."""
    from roost.serve._replica.actor import ServeReplica

    actor_class: ActorClass[Any] = roost.remote(type(str(deployment), (ServeReplica,), {}))
    return actor_class
