"""Defines `ClusterStore`, a service's handle on one cluster's data in Redis.

It names the cluster's keys, and reads and writes the two kinds of stream that link raylets to the
GCS: `reports`, which the leader reads, and `node:<id>`, with the notices for one raylet. The other
modules of the store take a `ClusterStore`, and each looks after its own keys.
"""

import asyncio
import copy
from collections.abc import AsyncIterator
from typing import Self

import structlog

from roost.core.model.states import NodeState
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import NodeBatch, NodeNotice, Notice
from roost.internal.reports_pb2 import Report
from roost.net.sockets import is_listening
from roost.state_dir.folder import CLUSTER_ID, DEFAULT_CLUSTER_ID, REDIS_URL, StateDir
from roost.store.connection import BLOCK_MS, RedisConnection, StreamEntry, UnbrokenConnection
from roost.store.format_1 import migrate_report
from roost.store.log_errors import Superseded
from roost.store.positions import Continuity, Position
from roost.system.concurrency import backoff_delays
from roost.system.errors import ClusterError, Unavailable

REPORT_FORMAT = 2
# A report is kept until the leader has read it, but the stream never has much more than this many.
MAX_REPORTS = 20_000
PAGE_ENTRIES = 500
# More than thousands of nodes send during one long turn of the leader.
REPORTS_PAGE_ENTRIES = 5000
TRIM_EVERY_ENTRIES = 200
# The reader of a stream also trims it once it has read this much.
_TRIM_EVERY_BYTES = 32 * 1024
_CONNECT_TIMEOUT_S = 5.0

# The name of the hash in which the leader stores the `Budgets` of `memory`.
BUDGETS_KEY = "budgets"
# A line of Lua after which a script's writes succeed even in a full Redis, so whoever uses it must
# bound them. Redis refuses a script for lack of memory only until its first write, and deleting a
# key that is never set counts as one. The flag `allow-oom` says the same, but Redis 6.2 lacks it.
WRITE_EVEN_IF_FULL = "redis.call('DEL', KEYS[1] .. ':never-set')"
# KEYS: the flag. ARGV: its lifetime.
_SET_FLAG = f"{WRITE_EVEN_IF_FULL}\nredis.call('SET', KEYS[1], 1, 'PX', ARGV[1])"

# Adds a report, and drops the oldest if the stream would exceed its budget with reports of this
# size. One huge report does not drop all of the others'. In a full Redis it replaces the sender's
# last one. Returns its id, and 1 if Redis is full.
# KEYS: reports, budgets. ARGV: the report, the id of the sender's last one.
_SEND_REPORT = f"""
local budget, kept = redis.call('HGET', KEYS[2], 'reports_bytes'), {MAX_REPORTS}
if budget then
  local size = math.min(math.max(#ARGV[1], 512), 16384)
  kept = math.min(math.max(math.floor(budget / size), 32), kept)
end
local id = redis.pcall('XADD', KEYS[1], 'MAXLEN', '~', kept, '*', 'b', ARGV[1])
if type(id) == 'string' then return {{id, 0}} end
redis.call('XDEL', KEYS[1], ARGV[2])
return {{redis.call('XADD', KEYS[1], 'MAXLEN', '~', kept, '*', 'b', ARGV[1]), 1}}
"""

log = structlog.get_logger()


def parse_report(data: bytes) -> Report:
    """Return an entry of the `reports` stream in today's format. Raises `DecodeError`."""
    report = Report.FromString(data)
    if not report.format:
        migrate_report(report)
    return report


def _notices_position(data: bytes) -> Position:
    batch = NodeBatch.FromString(data)
    return Position(batch.epoch, batch.sequence)


def _weight_bytes(entries: list[StreamEntry]) -> int:
    """Return the size of some entries, counted so that `TRIM_EVERY_ENTRIES` always make a trim."""
    least_bytes = _TRIM_EVERY_BYTES // TRIM_EVERY_ENTRIES + 1
    return sum(max(len(entry.value), least_bytes) for entry in entries)


class ClusterStore:
    """A connection to Redis, and the id of the cluster whose keys it uses.

    Calls raise `Unavailable` while Redis is away. The `follow` methods wait for it instead.
    """

    def __init__(self, url: str, cluster_id: str, local_socket: str = "") -> None:
        self.cluster_id = cluster_id
        self.redis = RedisConnection(url, local_socket)
        # Whether Redis was full when this process last sent a report.
        self.was_full = False
        self._last_report_id = b"0-0"

    @classmethod
    async def connect(cls, url: str, cluster_id: str, local_socket: str = "") -> Self:
        """Return a store whose Redis has answered, or raise `ClusterError`."""
        store = cls(url, cluster_id, local_socket)
        try:
            await store.redis.command("PING", timeout_s=_CONNECT_TIMEOUT_S)
        except ClusterError:
            await store.close()
            raise
        return store

    @classmethod
    async def of_state_dir(cls, state_dir: StateDir) -> Self:
        """Connect to the cluster that the environment or the state directory names."""
        cluster_id = state_dir.get(CLUSTER_ID) or DEFAULT_CLUSTER_ID
        url, path = state_dir.require(REDIS_URL), str(state_dir.redis_socket)
        # The socket is tried, as machines may share a state directory.
        is_local = (
            url.startswith("rediss") and url == state_dir.stored(REDIS_URL) and is_listening(path)
        )
        return await cls.connect(url, cluster_id, path if is_local else "")

    def unbroken(self) -> Self:
        """Return a handle on the same data through an `UnbrokenConnection`. Close it after use."""
        store = copy.copy(self)
        store.redis = UnbrokenConnection(self.redis)
        return store

    async def close(self) -> None:
        await self.redis.close()

    def key(self, name: str) -> str:
        """Return the full name of one of this cluster's keys."""
        return f"roost:{{{self.cluster_id}}}:{name}"

    async def set_flag(self, name: str, lifetime_ms: int) -> None:
        """Set a key that expires, even if Redis is full. `name` must be one of a fixed few."""
        await self.redis.command("EVAL", _SET_FLAG, 1, self.key(name), lifetime_ms)

    async def send_report(self, report: Report) -> None:
        """Store a report for the leader, even if Redis is full."""
        report.format = REPORT_FORMAT
        keys, body = (self.key("reports"), self.key(BUDGETS_KEY)), report.SerializeToString()
        self._last_report_id, was_full = await self.redis.command(
            "EVAL", _SEND_REPORT, 2, *keys, body, self._last_report_id
        )
        self.was_full = bool(was_full)

    async def report_entries(self) -> AsyncIterator[list[StreamEntry]]:
        """Yield pages of reports: those that are stored, then new ones as they come.

        Only the leader may call it, as it trims what it has read.
        """
        stream, after, untrimmed, block_ms = self.key("reports"), "0", 0, BLOCK_MS
        while True:
            # An empty page is yielded too, which shows that a full page before it was the last.
            entries = await self.redis.read(stream, after, REPORTS_PAGE_ENTRIES, block_ms)
            yield entries
            block_ms = 0 if len(entries) == REPORTS_PAGE_ENTRIES else BLOCK_MS
            if not entries:
                continue
            after, untrimmed = entries[-1].id, untrimmed + _weight_bytes(entries)
            if untrimmed >= _TRIM_EVERY_BYTES:
                await self.redis.command("XTRIM", stream, "MINID", after)
                untrimmed = 0

    async def follow_node(self, node_id: str) -> AsyncIterator[NodeBatch]:
        """Yield every notice for one raylet, in order.

        Only this reader trims a live node's stream, so it has no gaps. If the node has acted on a
        batch that the cluster has gone on without, it is told that it is dead.
        """
        name, untrimmed = f"node:{node_id}", 0
        continuity = Continuity(self.redis, self.key, _notices_position, Position())
        try:
            async for entries in self.follow(name, 0, continuity):
                for entry in entries:
                    yield NodeBatch.FromString(entry.value)
                untrimmed += _weight_bytes(entries)
                if untrimmed >= _TRIM_EVERY_BYTES:
                    try:
                        await self.redis.command("XTRIM", self.key(name), "MINID", entries[-1].id)
                    except Unavailable:
                        continue
                    untrimmed = 0
        except Superseded:
            death = NodeNotice(id=node_id, state=NodeState.DEAD, cause=Cause(code=Cause.FORGOTTEN))
            yield NodeBatch(notices=[Notice(node=death)])

    async def drop_notices(self, dead_node_id: str) -> None:
        """Delete a dead node's notices but for the last, which tells it that it is dead."""
        await self.redis.command("XTRIM", self.key(f"node:{dead_node_id}"), "MAXLEN", 1)

    async def follow(
        self, name: str, after: int, continuity: Continuity | None = None
    ) -> AsyncIterator[list[StreamEntry]]:
        """Yield pages of the entries after a sequence number, waiting while Redis is away.

        With `continuity` it also waits while Redis is behind, and raises `Superseded`.
        """
        stream, last, retry = self.key(name), f"{after}-0", None
        while True:
            try:
                entries = await self.redis.read(stream, last, PAGE_ENTRIES, BLOCK_MS)
                if continuity and not await continuity.accepts(entries):
                    raise Unavailable("it has lost batches that this process has read")
            except Unavailable as error:
                if retry is None:
                    log.warning("waiting for Redis", error=str(error))
                    retry = backoff_delays()
                await asyncio.sleep(next(retry))
                continue
            retry = None
            if entries:
                last = entries[-1].id
                yield entries
