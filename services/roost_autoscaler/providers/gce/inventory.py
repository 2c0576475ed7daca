"""The Compute Engine provider's in-memory record of the cluster's machines.

Google's own list is not enough. A launch fails in its operation, after the call has returned, and a
machine that was deleted leaves no trace in the list.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from google.cloud.compute_v1 import AggregatedListInstancesRequest, Instance, Operation

from roost.core.autoscale.reconcile import Presence, Sighting
from roost_autoscaler.providers.cloud.boot_script import BOOTING, ended_itself
from roost_autoscaler.providers.cloud.errors import CloudError
from roost_autoscaler.providers.gce.api import GceApi
from roost_autoscaler.providers.gce.errors import error_of
from roost_autoscaler.providers.gce.request import (
    CLUSTER_LABEL,
    INSTANCE_KEY,
    cluster_label,
    last_part,
    machine_name,
)
from roost_autoscaler.providers.gce.scripts import STOPPED_ATTRIBUTE

# The status of a machine that was known, and is no longer there.
GONE = "DELETED"

_STARTING = ("PENDING", "PROVISIONING", "STAGING")
_UP = (*_STARTING, "RUNNING")
# The operations by which Google itself ends a machine.
_EVICTIONS = {
    "compute.instances.preempted": "was preempted",
    "compute.instances.hostError": "was lost to a fault of its host",
    "compute.instances.terminateOnHostMaintenance": "was stopped for its host's maintenance",
}
_POWERED_OFF = "compute.instances.guestTerminate"
_OUTPUT_HINT = "Its output is in Cloud Logging if its metadata has serial-port-logging-enable: true"
_PAGE_SIZE = 500
# Asks that a zone which is down fail no list. Newer versions of the library lack the field.
_PARTIAL_LISTS = dict.fromkeys(
    {"return_partial_success"} & AggregatedListInstancesRequest.meta.fields.keys(), True
)
# How long a failed launch is remembered, so that the instance is not tried in that zone again.
_KEEP_FAILED_S = 3600.0


@dataclass
class GceMachine:
    """One of Google's machines. An instance has several if it was tried in several zones."""

    instance_id: str
    name: str
    zone: str
    # Google's id, which unlike the name is never used again.
    number: int
    status: str = "PROVISIONING"
    # Empty until the machine has been listed.
    created: str = ""
    # False if it was already on its way out when this provider first heard of it.
    was_up: bool = False
    # The names of this provider's operations on the machine, while they may be under way.
    inserting: str = ""
    deleting: str = ""
    # Why its launch failed. It then stands for no instance, and is only kept to be reported.
    launch_error: CloudError | None = None
    failed_s: float = 0.0
    # Why it is no longer up, once that has been looked into.
    ending: Sighting | None = None

    @property
    def is_up(self) -> bool:
        # A launch that fails passes through STOPPING before its operation says why.
        return self.status in _UP or bool(self.inserting)

    @property
    def sighting(self) -> Sighting:
        if not self.is_up:
            return self.ending or Sighting(
                Presence.EXITED, f"{self.place} is {self.status.lower()}"
            )
        doing = BOOTING if self.status == "RUNNING" else "is being created"
        return Sighting(Presence.UP, f"{self.place} {doing}")

    @property
    def place(self) -> str:
        return f"{self.name} in {self.zone}"


class GceInventory:
    """The machines that this provider has launched or seen, until they are ended here."""

    def __init__(self, api: GceApi, cluster_id: str) -> None:
        self._api, self._cluster_id = api, cluster_id
        self._machines: dict[int, GceMachine] = {}
        # The places that the last list could not reach, as in zones/us-west1-a.
        self.unreachable: list[str] = []
        # An older list that ended after a newer one would bring back what is gone.
        self._lock = asyncio.Lock()

    def machines(self) -> list[GceMachine]:
        """Return the machines: those that are up first, then oldest first.

        Every autoscaler arrives at the same order, so all choose the same one among duplicates.
        """
        return sorted(
            self._machines.values(), key=lambda m: (not m.is_up, not m.created, m.created, m.number)
        )

    def of(self, instance_id: str) -> list[GceMachine]:
        return [machine for machine in self.machines() if machine.instance_id == instance_id]

    def chosen(self) -> dict[str, GceMachine]:
        """Return the machine that stands for each instance."""
        return {m.instance_id: m for m in reversed(self.machines()) if not m.launch_error}

    def add_launch(self, instance_id: str, zone: str, operation: Operation) -> None:
        name, number = machine_name(self._cluster_id, instance_id), operation.target_id
        machine = self._machines.setdefault(number, GceMachine(instance_id, name, zone, number))
        machine.inserting, machine.was_up = operation.name, True

    def add(self, described: Instance | None) -> GceMachine | None:
        """Record what Google says of a machine, and return its record if it is this cluster's."""
        if not described or described.labels.get(CLUSTER_LABEL) != cluster_label(self._cluster_id):
            return None
        id = next((each.value for each in described.metadata.items if each.key == INSTANCE_KEY), "")
        # Someone's copy of a worker has its label and metadata, but another name.
        if described.name != machine_name(self._cluster_id, id):
            return None
        new = GceMachine(id, described.name, last_part(described.zone), described.id)
        machine = self._machines.setdefault(described.id, new)
        if machine.launch_error:
            return None
        machine.status, machine.created = described.status, described.creation_timestamp
        machine.was_up |= machine.is_up
        if machine.status == "RUNNING":
            machine.inserting = ""
        return machine

    def forget(self, machine: GceMachine) -> None:
        self._machines.pop(machine.number, None)

    async def refresh(self) -> None:
        """List the cluster's machines in every zone, and look into each that is not simply up."""
        async with self._lock:
            known = self.machines()
            pages = await self._api.call(
                "instances.aggregated_list",
                retry=True,
                filter=f'labels.{CLUSTER_LABEL} = "{cluster_label(self._cluster_id)}"',
                max_results=_PAGE_SIZE,
                **_PARTIAL_LISTS,
            )
            self.unreachable = sorted({place for page in pages for place in page.unreachables})
            zones = (zone for page in pages for zone in page.items.values())
            found = (self.add(described) for zone in zones for described in zone.instances)
            listed = {machine.number: machine for machine in found if machine}
            down = set(map(last_part, self.unreachable))
            missing = [m for m in known if m.number not in listed and m.zone not in down]
            await asyncio.gather(
                *(
                    self._look_into(m, is_listed=True)
                    for m in listed.values()
                    if m.status not in _UP
                ),
                *(self._look_into(m, is_listed=False) for m in missing),
            )

    async def operation(self, machine: GceMachine, name: str) -> Operation | None:
        """Return one of a machine's operations if it has ended, and otherwise None."""
        found = await self._api.find("zone_operations.get", zone=machine.zone, operation=name)
        if found is None:
            # Google keeps an operation only for a while after its end.
            return Operation()
        return found if found.status == Operation.Status.DONE else None

    async def _look_into(self, machine: GceMachine, is_listed: bool) -> None:
        """Learn what became of a machine. If a call fails, the next list asks again."""
        if machine.launch_error:
            if time.monotonic() > machine.failed_s + _KEEP_FAILED_S:
                self.forget(machine)
            return
        with contextlib.suppress(CloudError):
            if machine.inserting:
                if (ended := await self.operation(machine, machine.inserting)) is None:
                    return
                machine.inserting, machine.launch_error = "", error_of(ended)
                if machine.launch_error:
                    machine.status, machine.failed_s = GONE, time.monotonic()
                    return
            if not is_listed and machine.status != GONE:
                # The list may only be late.
                place = {"zone": machine.zone, "instance": machine.name}
                if self.add(await self._api.find("instances.get", **place)) is not machine:
                    machine.status = GONE
            if not (machine.is_up or machine.deleting or machine.ending):
                machine.ending = await self._ending(machine)
            is_news = not machine.deleting and (machine.was_up or machine.ending)
            if machine.status == GONE and not is_news:
                self.forget(machine)

    async def _ending(self, machine: GceMachine) -> Sighting | None:
        """Return why a machine is no longer up, or None if nothing says so yet."""
        # This is read first, as it goes with a machine that is deleting itself.
        report = ""
        with contextlib.suppress(CloudError):
            attribute = await self._api.call(
                "instances.get_guest_attributes",
                retry=False,
                zone=machine.zone,
                instance=machine.name,
                variable_key=STOPPED_ATTRIBUTE,
            )
            report = attribute.variable_value
        operations = []
        with contextlib.suppress(CloudError):
            pages = await self._api.call(
                "zone_operations.list", zone=machine.zone, filter=f"targetId = {machine.number}"
            )
            operations = [operation for page in pages for operation in page.items]
        kinds = {operation.operation_type for operation in operations}
        for kind, words in _EVICTIONS.items():
            if kind in kinds:
                return Sighting(Presence.EXITED, f"{machine.place} {words}", evicted=True)
        if report or _POWERED_OFF in kinds:
            return ended_itself(machine.place, report, _OUTPUT_HINT)
        # An earlier autoscaler may have launched it, and not seen the launch fail.
        error = next(filter(None, map(error_of, operations)), None)
        return Sighting(Presence.EXITED, str(error)) if error else None
