"""The virtual raylet with real connections, to its node stream in Redis and to the leader."""

import asyncio
from collections import Counter

from roost.internal import notices_pb2 as notices
from roost.internal.calls_pb2 import Call
from roost.internal.reports_pb2 import LEASE_PHASE_RUNNING, NodeReport
from roost.rpc.leader_client import LeaderClient
from roost.store.cluster_store import PAGE_ENTRIES, TRIM_EVERY_ENTRIES
from roost_raylet.reasons.why import NO_DEMAND
from tests.bench.scale.redis_link import RedisLink
from tests.virtual.raylet import Raylet


class _Leader(LeaderClient):
    """A leader client that gets the address from the fleet, which asks Redis once for all."""

    def __init__(self, fleet):
        super().__init__(fleet.store, fleet.token)
        self._fleet = fleet

    async def _find_leader(self):
        return await self._fleet.leader_other_than(None)

    async def _connect_to(self, address):
        try:
            await super()._connect_to(address)
        finally:
            # Thousands of retries at a dead address would take the one core that all share.
            if address in self._fleet.dead_leaders and not asyncio.current_task().cancelling():
                await self._fleet.leader_other_than(address)

    async def _until_replaced(self, address):
        await self._fleet.leader_other_than(address)


class SimulatedRaylet(Raylet):
    """A raylet whose workers start and end at once. A task runs until `finish` is called."""

    def __init__(self, info, fleet):
        super().__init__(info)
        self.id, self._fleet = info.id, fleet
        self.joined = False
        self.leader = _Leader(fleet)
        self._stream, self._untrimmed = fleet.store.key(f"node:{info.id}"), 0
        # By lease id: its part of a report, serialised.
        self._entries = {}
        self._report = None

    async def run(self):
        self._link = await RedisLink.open(self._fleet.redis_url, self._on_entries)
        try:
            self._read_on()
            self.changed()
            self.leader.call(Call(why=NO_DEMAND))
            self.leader.call(Call(identify_node=self.id))
            await self.leader.run()
        finally:
            self._link.close()

    def changed(self):
        self._report = None
        self._fleet.report_soon(self)

    def next_report(self):
        if self._report is None:
            self._report = self.report()
        else:
            self._report.node.number = self.number = self.number + 1
        return self._report.SerializeToString()

    def finish(self, backlog_id, lease_id):
        """End a task and give back its lease. Return False if the lease has gone already."""
        if self.tasks[backlog_id].running.pop(lease_id, None) is None:
            return False
        self.tasks[backlog_id].recalled.discard(lease_id)
        self.changed()
        return True

    def used(self):
        """Return the units of each resource and device that its leases take, outside bundles."""
        units = Counter()
        for lease in self.grants.values():
            if not lease.bundle.group_id:
                units.update(dict(lease.amounts))
                units.update({(each.resource, each.index): each.units for each in lease.devices})
        return units

    def _read_on(self):
        after = f"{self.applied}-0"
        commands = [("XREAD", "COUNT", PAGE_ENTRIES, "BLOCK", 0, "STREAMS", self._stream, after)]
        if self._untrimmed >= TRIM_EVERY_ENTRIES:
            commands.insert(0, ("XTRIM", self._stream, "MINID", after))
            self._untrimmed = 0
        self._link.send(commands)

    def _on_entries(self, reply):
        ((_, entries),) = reply
        for _, (_, body) in entries:
            self.read(notices.NodeBatch.FromString(body), 0)
        self._untrimmed += len(entries)
        if not self.joined:
            self.joined = True
            self._fleet.joined += 1
        if self._report:
            self._report.node.applied_sequence = self.applied
        self._read_on()

    def _apply(self, notice, now_ms):
        if notice.HasField("lease"):
            self._lease(notice.lease, now_ms)
            return
        if notice.node.state == "DEAD":
            self._fleet.deaths.setdefault(notice.node.id, asyncio.get_running_loop().time())
        super()._apply(notice, now_ms)

    def _lease(self, lease, now_ms):
        id, was_hosted = lease.id, lease.id in self.hosted
        super()._lease(lease, now_ms)
        if self.gone_ms.pop(id, None) is not None:
            del self.hosted[id], self.grants[id], self._entries[id]
            self.changed()
        elif not was_hosted and id in self.hosted:
            entry = NodeReport(hosted=[self._hosted(id, LEASE_PHASE_RUNNING)])
            self._entries[id] = entry.SerializeToString()
            self._fleet.hosted[lease.kind] += 1
            self.changed()
        if lease.home_id == self.id and lease.state == notices.LEASE_STATE_GRANTED:
            self._fleet.running.append((self, lease.demand_id, id))
            self.changed()

    def _prepare(self, lease, now_ms):
        """Do nothing, as no lease here has an environment to build."""

    def _add_hosted(self, report):
        report.MergeFromString(b"".join(self._entries.values()))
