"""Launching, listing and ending the containers of one cluster."""

import asyncio
import contextlib
import ipaddress
import random
import threading
import time
from collections.abc import Collection
from typing import Any

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.spec import ClusterSpec, NodeType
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
from roost_autoscaler.providers.join_config import JoinConfig, invite
from roost_autoscaler.providers.places import Places

# A container that stays unstarted for this long was left by an autoscaler that died.
START_PATIENCE_S = 90.0
_ENDED_STATES = ("exited", "dead")
_CREATE_TRIES = 20
_LONGEST_PAUSE_S = 0.5


class DockerProvider(Provider):
    """An instance's tag is a label on its container."""

    poll_s = 1.0

    def __init__(self, site: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(site, spec)
        self._engine = Engine()
        self._places = Places(site)
        self._tag = f"{CLUSTER_LABEL}={site.cluster_id}"
        self._choosing_gpus = threading.Lock()
        # A pull can take longer than a call may. By instance id: its image, and the launch.
        self._delayed: dict[str, tuple[str, asyncio.Task[None]]] = {}
        self._pulls: dict[str, asyncio.Task[None]] = {}
        # By container id.
        self._unstarted_since_s: dict[str, float] = {}

    async def check(self, needed: Collection[str] = ()) -> None:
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
        # Read first: a launch that ends during the call may be in neither this nor the list.
        delayed = {id: _sighting_of_delayed(*each) for id, each in self._delayed.items()}
        listed = await asyncio.to_thread(self._engine.containers, self._tag)
        self._unstarted_since_s = {
            each["Id"]: self._unstarted_since_s.get(each["Id"], time.monotonic())
            for each in listed
            if each["State"] == "created"
        }
        found = {each["Labels"][INSTANCE_LABEL]: await self._sighting(each) for each in listed}
        return delayed | found

    async def launch(self, launch: LaunchRequest) -> None:
        if launch.instance_id in self._delayed:
            return
        settings = self._settings_for(launch.node_type)
        invitation = await invite(self.site.state_dir)
        try:
            await asyncio.to_thread(self._run, launch, settings, invitation)
        except NoImage:
            if launch.instance_id not in self._delayed:
                task = asyncio.create_task(self._pull_and_run(launch, settings, invitation))
                self._delayed[launch.instance_id] = settings.image, task

    async def terminate(self, instance_id: str) -> None:
        if delayed := self._delayed.pop(instance_id, None):
            delayed[1].cancel()
        for each in await asyncio.to_thread(self._containers_of, instance_id):
            await asyncio.to_thread(self._engine.remove, each["Id"])

    async def release(self) -> None:
        fix = "Give DOCKER_HOST the value that it had then, or `docker context use` that context"
        self._places.check_off(self._engine.name, fix)

    async def close(self) -> None:
        tasks = [*self._pulls.values(), *(task for _, task in self._delayed.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._engine.close()

    def _settings_for(self, node_type: NodeType) -> ContainerSettings:
        settings = settings_for(node_type, self.settings)
        if settings.network != HOST_NETWORK and _is_loopback(self.site.host):
            raise ProviderError(
                f"containers on the network {settings.network} cannot reach a cluster on "
                f"{self.site.host}: leave provider.network out, or give --host the address of "
                "that network's gateway"
            )
        return settings

    def _containers_of(self, instance_id: str) -> list[dict[str, Any]]:
        return self._engine.containers(self._tag, f"{INSTANCE_LABEL}={instance_id}")

    async def _pull_and_run(
        self, launch: LaunchRequest, settings: ContainerSettings, invitation: JoinConfig
    ) -> None:
        image = settings.image
        if image not in self._pulls or self._pulls[image].done():
            self._pulls[image] = asyncio.create_task(asyncio.to_thread(self._engine.pull, image))
        await asyncio.shield(self._pulls[image])
        await asyncio.to_thread(self._run, launch, settings, invitation)
        del self._delayed[launch.instance_id]

    def _run(
        self, launch: LaunchRequest, settings: ContainerSettings, invitation: JoinConfig
    ) -> None:
        """In one thread, so that a cancelled launch leaves no container half made."""
        if (id := self._create(launch, settings, invitation)) is None:
            return
        self._places.note(self._engine.name)
        try:
            self._engine.start(id, container.secrets_archive(invitation))
        except ProviderError:
            # If this fails too, the container is listed, and the reconciler ends it.
            with contextlib.suppress(ProviderError):
                self._engine.remove(id)
            raise

    def _create(
        self, launch: LaunchRequest, settings: ContainerSettings, invitation: JoinConfig
    ) -> str | None:
        """The new container's id, or nothing if the instance already has one.

        Another process may pick the same GPU at the same moment. Each looks again after it has
        created its container, so at least one of them sees the other, and gives way.
        """
        cluster_id = self.site.cluster_id
        name = container.name_of(cluster_id, launch.instance_id)
        for _ in range(_CREATE_TRIES):
            if self._containers_of(launch.instance_id):
                return None
            with self._choosing_gpus:
                gpus = container.pick_gpus(launch, settings, self._taken_gpus(name))
                request = container.request(cluster_id, launch, settings, invitation, gpus)
                # The engine reserves a name before it lists the container.
                if id := self._engine.create(name, request):
                    if not gpus or self._taken_gpus(name).isdisjoint(gpus):
                        return id
                    self._engine.remove(id)
            time.sleep(random.uniform(0, _LONGEST_PAUSE_S))
        raise ProviderError(
            f"other containers keep taking the name {name} or its GPUs: remove any of that name"
        )

    def _taken_gpus(self, own_name: str) -> set[str]:
        """By the other nodes on this engine, of whichever cluster."""
        return {
            gpu
            for each in self._engine.containers(GPUS_LABEL)
            if each["State"] not in _ENDED_STATES and f"/{own_name}" not in each["Names"]
            for gpu in container.gpus_of(each)
        }

    async def _sighting(self, listed: dict[str, Any]) -> Sighting:
        if listed["State"] in _ENDED_STATES:
            last = await asyncio.to_thread(self._engine.last_moment, listed["Id"])
            if last is None:
                return Sighting(Presence.EXITED, "its container was removed")
            evicted = container.ran_out_of_memory(last[0])
            return Sighting(Presence.EXITED, container.exit_words(*last), evicted)
        now_s = time.monotonic()
        if now_s - self._unstarted_since_s.get(listed["Id"], now_s) > START_PATIENCE_S:
            return Sighting(Presence.EXITED, "its container was created, and never started")
        return Sighting(Presence.UP)


def _sighting_of_delayed(image: str, launch: asyncio.Task[None]) -> Sighting:
    if launch.done() and not launch.cancelled() and (error := launch.exception()):
        return Sighting(Presence.EXITED, str(error))
    return Sighting(Presence.UP, f"pulling the image {image}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
