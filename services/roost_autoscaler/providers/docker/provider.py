"""Launches, lists and removes the containers of one cluster on a Docker engine."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import Collection
from typing import Any

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.spec import ClusterSpec, NodeType
from roost.kit.script import failure_cause
from roost.net.addresses import is_loopback
from roost_autoscaler.providers.docker import container
from roost_autoscaler.providers.docker.container import CLUSTER_LABEL, GPUS_LABEL, INSTANCE_LABEL
from roost_autoscaler.providers.docker.engine import Engine, NoImage
from roost_autoscaler.providers.docker.settings import HOST_NETWORK, ContainerSettings, settings_for
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)
from roost_autoscaler.providers.join_config import JoinConfig, load_join_config
from roost_autoscaler.providers.launch_locations import LaunchLocations

# A container that stays unstarted for this long was left by an autoscaler that died.
START_TIMEOUT_S = 90.0
_ENDED_STATES = ("exited", "dead")
_CREATE_TRIES = 20
_MAX_RETRY_PAUSE_S = 0.5


class DockerProvider(Provider):
    """Runs instances as containers. An instance's tag is a label on its container."""

    poll_s = 1.0

    def __init__(self, context: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(context, spec)
        self._engine = Engine()
        self._locations = LaunchLocations(context)
        self._tag = f"{CLUSTER_LABEL}={context.cluster_id}"
        self._choosing_gpus = threading.Lock()
        # Launches that wait in the background for a pull, which can outlast a call's timeout. For
        # each instance id: the image, and the launch's task.
        self._waiting_for_image: dict[str, tuple[str, asyncio.Task[None]]] = {}
        self._pulls: dict[str, asyncio.Task[None]] = {}
        # When each container, by id, was first seen created but not started.
        self._unstarted_since_s: dict[str, float] = {}

    async def check(self, needed: Collection[str] = ()) -> None:
        """Check the engine, and the network and image of each node type that may launch.

        A missing image is an error only if its type is `needed`, or if no type has its image.
        """
        await self.instances()
        usable = [each for each in self.spec.types.values() if self.spec.bounds[each.name].maximum]
        missing = []
        for node_type in usable:
            settings = self._settings_for(node_type)
            await asyncio.to_thread(self._engine.check_network, settings.network)
            try:
                await asyncio.to_thread(self._engine.check_image, settings.image)
            except ProviderError as error:
                if node_type.name in needed:
                    raise
                missing.append(error)
        if missing and len(missing) == len(usable):
            raise missing[0]

    async def instances(self) -> dict[str, Sighting]:
        # These are read before the list. Otherwise a launch that finishes during the call could be
        # missing from both.
        waiting = {id: _sighting_of_waiting(*each) for id, each in self._waiting_for_image.items()}
        listed = await asyncio.to_thread(self._engine.containers, self._tag)
        self._unstarted_since_s = {
            each["Id"]: self._unstarted_since_s.get(each["Id"], time.monotonic())
            for each in listed
            if each["State"] == "created"
        }
        found = {each["Labels"][INSTANCE_LABEL]: await self._sighting(each) for each in listed}
        return waiting | found

    async def launch(self, launch: LaunchRequest) -> None:
        if launch.instance_id in self._waiting_for_image:
            return
        settings = self._settings_for(launch.node_type)
        join_config = await load_join_config(self.context.state_dir)
        try:
            await asyncio.to_thread(self._create_and_start, launch, settings, join_config)
        except NoImage:
            if launch.instance_id not in self._waiting_for_image:
                task = asyncio.create_task(self._pull_and_start(launch, settings, join_config))
                self._waiting_for_image[launch.instance_id] = settings.image, task

    async def terminate(self, instance_id: str) -> None:
        if waiting := self._waiting_for_image.pop(instance_id, None):
            _, task = waiting
            task.cancel()
        for each in await asyncio.to_thread(self._containers_of, instance_id):
            await asyncio.to_thread(self._engine.remove, each["Id"])

    async def release(self) -> None:
        fix = "Give DOCKER_HOST the value that it had then, or `docker context use` that context"
        self._locations.clear(self._engine.name, fix)

    async def close(self) -> None:
        tasks = [*self._pulls.values(), *(task for _, task in self._waiting_for_image.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._engine.close()

    def _settings_for(self, node_type: NodeType) -> ContainerSettings:
        settings = settings_for(node_type, self.settings)
        if settings.network != HOST_NETWORK and is_loopback(self.context.host):
            raise ProviderError(
                f"containers on the network {settings.network} cannot reach a cluster on "
                f"{self.context.host}: leave provider.network out, or give --host the address of "
                "that network's gateway"
            )
        return settings

    def _containers_of(self, instance_id: str) -> list[dict[str, Any]]:
        return self._engine.containers(self._tag, f"{INSTANCE_LABEL}={instance_id}")

    async def _pull_and_start(
        self, launch: LaunchRequest, settings: ContainerSettings, join_config: JoinConfig
    ) -> None:
        """Pull the image and then launch. Launches that need the same image share one pull."""
        image = settings.image
        if image not in self._pulls or self._pulls[image].done():
            self._pulls[image] = asyncio.create_task(asyncio.to_thread(self._engine.pull, image))
        await asyncio.shield(self._pulls[image])
        await asyncio.to_thread(self._create_and_start, launch, settings, join_config)
        del self._waiting_for_image[launch.instance_id]

    def _create_and_start(
        self, launch: LaunchRequest, settings: ContainerSettings, join_config: JoinConfig
    ) -> None:
        """Create and start an instance's container.

        Both steps run in one thread, so that a cancelled launch leaves no container half made.
        """
        if (id := self._create(launch, settings, join_config)) is None:
            return
        self._locations.record(self._engine.name)
        try:
            self._engine.start(id, container.added_files(join_config))
        except ProviderError:
            # If this fails too, the container is listed, and the reconciler ends it.
            with contextlib.suppress(ProviderError):
                self._engine.remove(id)
            raise

    def _create(
        self, launch: LaunchRequest, settings: ContainerSettings, join_config: JoinConfig
    ) -> str | None:
        """Create the container and return its id, or None if the instance already has one.

        Another process may pick the same GPU at the same moment. Each looks again after it has
        created its container, so at least one of them sees the other, and gives way.
        """
        cluster_id = self.context.cluster_id
        name = container.name_of(cluster_id, launch.instance_id)
        for _ in range(_CREATE_TRIES):
            if self._containers_of(launch.instance_id):
                return None
            with self._choosing_gpus:
                gpus = container.pick_gpus(launch, settings, self._taken_gpus(name))
                request = container.request(cluster_id, launch, settings, join_config, gpus)
                # This gives None if another launch has the name. The engine reserves a name before
                # it lists the container, so the next try looks again.
                if id := self._engine.create(name, request):
                    if not gpus or self._taken_gpus(name).isdisjoint(gpus):
                        return id
                    self._engine.remove(id)
            time.sleep(random.uniform(0, _MAX_RETRY_PAUSE_S))
        raise ProviderError(
            f"other containers keep taking the name {name} or its GPUs: remove any of that name"
        )

    def _taken_gpus(self, own_name: str) -> set[str]:
        """Return the GPUs of the other nodes on this engine, whichever cluster they are in."""
        taken: set[str] = set()
        for each in self._engine.containers(GPUS_LABEL):
            if each["State"] not in _ENDED_STATES and f"/{own_name}" not in each["Names"]:
                taken |= container.gpus_of(each)
        return taken

    async def _sighting(self, listed: dict[str, Any]) -> Sighting:
        if listed["State"] in _ENDED_STATES:
            last = await asyncio.to_thread(self._engine.final_state, listed["Id"])
            if last is None:
                return Sighting(Presence.EXITED, "its container was removed")
            state, last_line = last
            evicted = container.ran_out_of_memory(state)
            detail = container.exit_message(state, last_line)
            return Sighting(Presence.EXITED, detail, evicted, failure_cause(last_line))
        now_s = time.monotonic()
        if now_s - self._unstarted_since_s.get(listed["Id"], now_s) > START_TIMEOUT_S:
            return Sighting(Presence.EXITED, "its container was created, and never started")
        return Sighting(Presence.UP)


def _sighting_of_waiting(image: str, launch: asyncio.Task[None]) -> Sighting:
    if launch.done() and not launch.cancelled() and (error := launch.exception()):
        return Sighting(Presence.EXITED, str(error))
    return Sighting(Presence.UP, f"pulling the image {image}")
