"""Simulated raylets in one event loop, with a real raylet's heartbeat."""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict

from roost.internal.types_pb2 import NodeInfo
from roost.protocol.wire import VERSIONS
from roost.rpc.leader_client import CHECK_LEADER_S
from roost.state_dir.folder import REDIS_URL, TOKEN
from roost.store.cluster_store import MAX_REPORTS, ClusterStore
from roost.store.leadership import leader_address
from roost.system.errors import Unavailable
from roost_raylet.gcs.reporter import HEARTBEAT_S
from tests.bench.scale.raylet import SimulatedRaylet
from tests.bench.scale.redis_link import RedisLink

_TICK_S = 0.005
# A raylet's changes within this time go in one report. A real one sends some of them sooner.
_COALESCE_S = 0.02


class Fleet:
    """All the simulated raylets of a run. It sends their reports, and finds the leader for them."""

    def __init__(self, state_dir, store):
        self.store, self.token, self.redis_url = (
            store,
            state_dir.require(TOKEN),
            state_dir.require(REDIS_URL),
        )
        self.raylets, self.killed = {}, set()
        self.dead_leaders = set()
        self.joined = 0
        # By kind: the grants that hosts have read.
        self.hosted = Counter()
        # (home, backlog id, lease id) for each task lease whose grant its home has read.
        self.running = []
        # By node id: when a raylet first read that it had died.
        self.deaths = {}
        self._leader, self._new_leader = None, asyncio.Event()
        self._jobs = {}
        self._changed = {}
        # By raylet, the longest silent first.
        self._reported_s = OrderedDict()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, state_dir):
        fleet = cls(state_dir, await ClusterStore.of_state_dir(state_dir))
        try:
            async with asyncio.TaskGroup() as fleet._group:
                own = [fleet.spawn(fleet._report()), fleet.spawn(fleet._follow_leader())]
                yield fleet
                for job in (*own, *fleet._jobs.values()):
                    job.cancel()
        finally:
            await fleet.store.close()

    def spawn(self, coroutine):
        """Start a task whose error ends the run."""
        return self._group.create_task(coroutine)

    def start(self, resources, **fields):
        number = len(self.raylets) + len(self.killed)
        # Nothing connects to this address. It must be unique, as the GCS takes a node with
        # another's address for that node's replacement.
        address = f"127.1.{number // 256}.{number % 256}:1"
        id = f"{number:08x}" * 2
        info = NodeInfo(id=id, address=address, versions=VERSIONS, resources=resources, **fields)
        raylet = self.raylets[id] = SimulatedRaylet(info, self)
        self._jobs[id] = self.spawn(raylet.run())
        return raylet

    def kill(self, raylet):
        """Stop a raylet and close its connections, as `kill -9` would."""
        self._jobs.pop(raylet.id).cancel()
        self.killed.add(self.raylets.pop(raylet.id).id)
        self._changed.pop(raylet, None)
        self._reported_s.pop(raylet, None)

    def report_soon(self, raylet):
        if raylet.id in self.raylets:
            self._changed[raylet] = None

    async def leader_other_than(self, address):
        while self._leader in (None, address):
            await self._new_leader.wait()
        return self._leader

    async def _follow_leader(self):
        while True:
            with contextlib.suppress(Unavailable):
                if (address := await leader_address(self.store)) != self._leader:
                    self._leader = address
                    self._new_leader.set()
                    self._new_leader.clear()
            await asyncio.sleep(CHECK_LEADER_S / 2)

    async def _report(self):
        link = await RedisLink.open(self.redis_url)
        add = "XADD", self.store.key("reports"), "MAXLEN", "~", MAX_REPORTS, "*", "b"
        # Redis is still asked for the leader as often as real raylets would ask it.
        check = "MGET", self.store.key("leader"), self.store.key("lost")
        checked_s = time.monotonic()
        with contextlib.closing(link):
            while True:
                await asyncio.sleep(_TICK_S)
                now_s = time.monotonic()
                checks = round(len(self.raylets) * min((now_s - checked_s) / CHECK_LEADER_S, 1))
                checked_s = now_s
                link.send([(*add, raylet.next_report()) for raylet in self._due(now_s)])
                link.send([check] * checks)

    def _due(self, now_s):
        """Return the raylets that have a change or a heartbeat to report, and reset those."""
        recent_s, last_s = now_s - _COALESCE_S, self._reported_s.get
        due = {raylet: None for raylet in self._changed if last_s(raylet, 0) <= recent_s}
        for raylet, reported_s in self._reported_s.items():
            if now_s - reported_s < HEARTBEAT_S - _TICK_S / 2:
                break
            due[raylet] = None
        for raylet in due:
            self._changed.pop(raylet, None)
            self._reported_s[raylet] = now_s
            self._reported_s.move_to_end(raylet)
        return due
