"""Lists a cluster's EC2 machines, even while one of the region's zones is down.

During such an outage, DescribeInstances fails unless it is given only the ids of machines in other
zones. So the ids are kept by zone, in the state directory, where `roost down` finds them too.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from roost_autoscaler.providers.cloud.calls import Json
from roost_autoscaler.providers.cloud.errors import CloudError, ErrorKind
from roost_autoscaler.providers.ec2.api import Ec2Api, filters
from roost_autoscaler.providers.ec2.inventory import MachineRecord
from roost_autoscaler.providers.interface import ProviderContext, ProviderError

_FILE = "ec2-machines.json"
# The most that DescribeInstances allows. EC2 may send fewer, or none, and still have more.
_PAGE_SIZE = 1000


class Listing(NamedTuple):
    """The answer to a list, and the ids of the known machines that it could not cover."""

    reservations: list[Json]
    unknown: set[str]


class MachineLister:
    """Lists machines by their tags, or failing that by their ids."""

    def __init__(self, api: Ec2Api, context: ProviderContext) -> None:
        self._api, self._state_dir = api, context.state_dir
        # The zone of each known machine, by EC2's id. None until the file has been read.
        self._zones: dict[str, str] | None = None
        # Why the last list by tags failed, if it did.
        self._outage: CloudError | None = None

    async def find(self, tags: dict[str, str]) -> Listing:
        """Return the machines with these tags. During an outage, others may be among them."""
        parameters = filters({f"tag:{key}": value for key, value in tags.items()})
        try:
            reservations = await self._api.list_all(
                "DescribeInstances",
                "Reservations",
                parameters | {"MaxResults": _PAGE_SIZE},
                retry=not self._outage,
            )
        except CloudError as error:
            if error.kind is not ErrorKind.UNANSWERED or not await self._region_answers():
                self._outage = None
                raise
            self._outage = error
            return await self._list_by_zone()
        self._outage = None
        return Listing(reservations, set())

    def remember(self, records: Iterable[MachineRecord]) -> None:
        """Store the ids of the cluster's machines. Failure to write stops nothing."""
        zones = {record.ec2_id: record.zone for record in records}
        if self._outage:
            zones = self._known() | zones
        if zones != self._known():
            self._zones = zones
            with contextlib.suppress(OSError):
                self._state_dir.write(_FILE, json.dumps(zones).encode())

    def forget_all(self) -> None:
        """Remove the stored ids, or raise if the last list may have missed a machine."""
        if self._outage:
            raise ProviderError(f"not every zone could be searched for instances: {self._outage}")
        self._zones = {}
        with contextlib.suppress(OSError):
            (self._state_dir.path / _FILE).unlink()

    def _known(self) -> dict[str, str]:
        if self._zones is None:
            self._zones = {}
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._zones = dict(json.loads((self._state_dir.path / _FILE).read_bytes()))
        return self._zones

    async def _region_answers(self) -> bool:
        try:
            await self._api.call("DescribeSubnets", {"MaxResults": 5}, retry=False)
        except CloudError:
            return False
        return True

    async def _list_by_zone(self) -> Listing:
        by_zone: dict[str, list[str]] = {}
        for ec2_id, zone in self._known().items():
            by_zone.setdefault(zone, []).append(ec2_id)
        found = Listing([], set())
        await asyncio.gather(*(self._describe(tuple(ids), found) for ids in by_zone.values()))
        return found

    async def _describe(self, ids: tuple[str, ...], found: Listing) -> None:
        """Add these machines of one zone to `found`."""
        try:
            answer = await self._api.call("DescribeInstances", {"InstanceIds": ids}, retry=False)
            found.reservations.extend(answer["Reservations"])
        except CloudError as error:
            if error.kind is not ErrorKind.NOT_READY:
                found.unknown.update(ids)
            elif middle := len(ids) // 2:
                # One id that is too new or too old fails the whole call.
                await self._describe(ids[:middle], found)
                await self._describe(ids[middle:], found)
