"""Launches, lists and deletes the Compute Engine machines of one cluster."""

import asyncio
import time
import uuid
from collections.abc import Collection

import structlog
from google.cloud.compute_v1 import Instance

from roost.config.launcher.setup import split_node_config
from roost.core.autoscale.reconcile import Sighting
from roost.core.model.phrases import listed
from roost.core.model.spec import ClusterSpec
from roost_autoscaler.providers.cloud.boot_script import TRIAL_JOIN_CONFIG, boot_script
from roost_autoscaler.providers.cloud.calls import LIST_GAP_S
from roost_autoscaler.providers.cloud.capacity import CapacityHistory, zone_list
from roost_autoscaler.providers.cloud.errors import CloudError, ErrorKind
from roost_autoscaler.providers.gce.api import GceApi, endpoint
from roost_autoscaler.providers.gce.errors import CAPACITY_FIX, error_of
from roost_autoscaler.providers.gce.inventory import GONE, GceInventory, GceMachine
from roost_autoscaler.providers.gce.lookups import Lookups, region_of
from roost_autoscaler.providers.gce.request import (
    MachineSettings,
    in_zone,
    instance_body,
    last_part,
)
from roost_autoscaler.providers.gce.scripts import hooks, script_metadata
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)
from roost_autoscaler.providers.join_config import JoinConfig, load_join_config
from roost_autoscaler.providers.launch_locations import LaunchLocations

# How long `release` waits for Google to list a launch from the cluster's last moments.
SETTLE_S = 3.0

_PROJECT_FIX = "Use the credentials or the GOOGLE_CLOUD_PROJECT that it was started with"

log = structlog.get_logger()


class GceProvider(Provider):
    """Runs instances as Compute Engine machines, which are labelled with the cluster's id.

    A launch does not wait for its operation. If that fails, the instance leaves the list, so the
    autoscaler launches it again: in the next zone if the last had no capacity, and otherwise only
    to be told the error. A name is unique only within a zone, so two autoscalers may each succeed
    in a different one. Whoever then lists both machines deletes the younger.
    """

    poll_s = 5.0
    list_lag_s = 60.0

    def __init__(self, context: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(context, spec)
        self._api = GceApi(self.settings.get("project_id"))
        self._inventory = GceInventory(self._api, context.cluster_id)
        self._lookups = Lookups(self._api)
        self._locations = LaunchLocations(context)
        self._capacity = CapacityHistory()
        self._list_at_s = 0.0

    async def instances(self) -> dict[str, Sighting]:
        """List the instances, and delete any machine of one that was launched twice."""
        await self._list()
        chosen = self._inventory.chosen()
        for machine in self._inventory.machines():
            if not machine.launch_error and chosen[machine.instance_id] is not machine:
                try:
                    await self._delete(machine)
                except ProviderError as error:
                    log.warning("cannot end a duplicate", machine=machine.place, error=str(error))
        return {id: machine.sighting for id, machine in self._inventory.chosen().items()}

    async def launch(self, launch: LaunchRequest) -> None:
        """Start the instance unless it exists, in the first zone that has not refused it."""
        id, type_name = launch.instance_id, launch.node_type.name
        if id in self._inventory.chosen():
            return
        errors = {m.zone: m.launch_error for m in self._inventory.of(id) if m.launch_error}
        for zone, failed in errors.items():
            self._note_failure(type_name, zone, failed)
        machine, body = await self._prepare(launch, await load_join_config(self.context.state_dir))
        zones = await self._lookups.zones(machine, self.settings)
        for zone in sorted(zones, key=lambda zone: self._capacity.rank(type_name, zone)):
            if zone not in errors:
                try:
                    await self._insert(id, machine, body, zone)
                    return
                except CloudError as error:
                    self._note_failure(type_name, zone, error)
                    errors[zone] = error
        tried = f" (no room in any of {len(zones)} zones)" if len(zones) > 1 else ""
        raise ProviderError(f"{errors[zones[0]].problem}{tried}. {CAPACITY_FIX}")

    async def terminate(self, instance_id: str) -> None:
        if not self._inventory.of(instance_id):
            await self._inventory.refresh()
        for machine in self._inventory.of(instance_id):
            await self._delete(machine)

    async def check(self, needed: Collection[str] = ()) -> None:
        """Look up all that each launch refers to, as Compute Engine has no dry run."""
        await self._list()
        for name, node_type in self.spec.types.items():
            if self.spec.bounds[name].maximum:
                try:
                    launch = LaunchRequest("check-0", node_type, "check-0")
                    machine, _ = await self._prepare(launch, TRIAL_JOIN_CONFIG)
                    zones = await self._lookups.zones(machine, self.settings)
                    await self._lookups.subnetwork(machine, zones[0])
                    await self._lookups.check_images(machine)
                except ProviderError as error:
                    raise ProviderError(f"node type {name}: {error}") from None

    async def release(self) -> None:
        """Wait until Google has begun to delete every machine, since it may still refuse."""
        await asyncio.sleep(SETTLE_S)
        await self._list()
        while left := [
            m for m in self._inventory.machines() if not (m.deleting and m.status == "STOPPING")
        ]:
            for machine in left:
                await self._delete(machine)
            await self._list()
        regions = {self.settings.get("region")}
        regions |= set(map(region_of, zone_list(self.settings.get("availability_zone"))))
        if down := [
            z for z in map(last_part, self._inventory.unreachable) if region_of(z) in regions
        ]:
            raise ProviderError(f"{listed(down)} could not be searched for instances")
        self._locations.clear(self._location, _PROJECT_FIX)

    async def close(self) -> None:
        self._api.close()

    @property
    def _location(self) -> str:
        return f"Google Cloud project {self._api.project}"

    async def _list(self) -> None:
        await asyncio.sleep(self._list_at_s - time.monotonic())
        self._list_at_s = time.monotonic() + LIST_GAP_S
        await self._inventory.refresh()

    def _note_failure(self, type_name: str, zone: str, error: CloudError) -> None:
        """Record that a launch failed in a zone, and raise unless the next zone is to be tried.

        After any error but a lack of capacity, the next zone would fail too or make a duplicate.
        """
        if error.kind in (ErrorKind.NO_CAPACITY, ErrorKind.UNANSWERED):
            self._capacity.record_failure(type_name, zone)
        if error.kind is not ErrorKind.NO_CAPACITY:
            raise error

    async def _prepare(
        self, launch: LaunchRequest, join_config: JoinConfig
    ) -> tuple[MachineSettings, Instance]:
        """Return a launch's settings, and the machine to create in whichever zone."""
        config, setup = split_node_config(launch.node_type.node_config_json)
        machine = await self._lookups.machine(config)
        own_hooks = hooks(machine.metadata, endpoint(), machine.notice_s)
        script = boot_script(launch, join_config, setup, self.spec, own_hooks)
        metadata = script_metadata(machine.metadata, script)
        return machine, instance_body(
            machine, self.context.cluster_id, launch.instance_id, metadata
        )

    async def _insert(
        self, instance_id: str, machine: MachineSettings, body: Instance, zone: str
    ) -> None:
        """Ask for a machine in one zone, or adopt the one that is there under its name."""
        subnetwork = await self._lookups.subnetwork(machine, zone)
        template = (
            {"source_instance_template": machine.template_url} if machine.template_url else {}
        )
        try:
            operation = await self._api.call(
                "instances.insert",
                retry=True,
                zone=zone,
                instance_resource=in_zone(body, zone, subnetwork),
                # With it, a call that is repeated after a lost answer gets the first's operation.
                request_id=str(uuid.uuid4()),
                **template,
            )
        except CloudError as error:
            if error.kind is not ErrorKind.ALREADY_USED or not self._inventory.add(
                await self._api.find("instances.get", zone=zone, instance=body.name)
            ):
                raise
        else:
            if failed := error_of(operation):
                raise failed
            self._inventory.add_launch(instance_id, zone, operation)
        self._locations.record(self._location)

    async def _delete(self, machine: GceMachine) -> None:
        """Begin to delete a machine, or raise if that has failed. Nothing else here deletes one."""
        if machine.status == GONE:
            self._inventory.forget(machine)
        elif not machine.deleting:
            place = {"zone": machine.zone, "instance": machine.name}
            # If it is not found, it is gone or not yet made, and the next list says which.
            if operation := await self._api.find("instances.delete", **place):
                machine.deleting = operation.name
        elif (ended := await self._inventory.operation(machine, machine.deleting)) is not None:
            if (error := error_of(ended)) and error.kind is not ErrorKind.NOT_FOUND:
                machine.deleting = ""
                raise error
            self._inventory.forget(machine)
