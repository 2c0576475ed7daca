"""A cluster's Redis streams: `reports`, `log`, `node:<id>`, and each submitted job's output."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from typing import NamedTuple, Self

import structlog
from google.protobuf.message import DecodeError

from roost.bus.connection import BLOCK_MS, Connection, Entry
from roost.bus.errors import ClusterError, Fenced, Unavailable
from roost.bus.home import CLUSTER_ID, DEFAULT_CLUSTER_ID, REDIS_URL, Home
from roost.bus.service import pauses
from roost.internal.events_pb2 import Batch
from roost.internal.notices_pb2 import NodeBatch
from roost.internal.reports_pb2 import Report

LOG_FORMAT = 1
MAX_REPORTS = 20_000
# Write output in chunks of at most this size: a job keeps its last MAX_OUTPUT_CHUNKS.
OUTPUT_CHUNK_BYTES = 16 * 1024
MAX_OUTPUT_CHUNKS = 10_000
OUTPUT_KEPT_S = 7 * 24 * 3600
DEAD_NODE_STREAM_KEPT_S = 3600
_PAGE = 500
_TRIM_EVERY = 200

# Lua does not roll back, so every check comes before the first write.
# KEYS: epoch, log, node streams. ARGV: the leader's epoch, sequence, batch, then for each node its
# notices and how long to keep its stream (0 is for ever).
_APPEND = """
local id = ARGV[2] .. '-0'
local stored = redis.call('XRANGE', KEYS[2], id, id)[1]
if stored and stored[2][2] == ARGV[3] then return 'OK' end
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 'this GCS is no longer the leader' end
local function last(key)
  local entry = redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1]
  return entry and tonumber(string.match(entry[1], '^%d+')) or 0
end
local sequence, at = tonumber(ARGV[2]), last(KEYS[2])
if at ~= sequence - 1 then return 'the log ends at ' .. at .. ', not at ' .. (sequence - 1) end
for i = 3, #KEYS do
  if last(KEYS[i]) >= sequence then return KEYS[i] .. ' is ahead of the log' end
end
redis.call('XADD', KEYS[2], id, 'b', ARGV[3])
for i = 3, #KEYS do
  redis.call('XADD', KEYS[i], id, 'b', ARGV[2 * i - 2])
  if ARGV[2 * i - 1] ~= '0' then redis.call('EXPIRE', KEYS[i], ARGV[2 * i - 1]) end
end
return 'OK'
"""

log = structlog.get_logger()


class Output(NamedTuple):
    cursor: str
    data: bytes
    stderr: bool


class Bus:
    """Calls raise `Unavailable` while Redis is away; the `follow_` methods wait for it instead."""

    def __init__(self, url: str, cluster_id: str) -> None:
        self.url = url
        self.cluster_id = cluster_id
        self.redis = Connection(url)

    @classmethod
    async def connect(cls, url: str, cluster_id: str) -> Self:
        bus = cls(url, cluster_id)
        try:
            await bus.redis.command("PING")
        except ClusterError:
            await bus.close()
            raise
        return bus

    @classmethod
    async def of_home(cls, home: Home) -> Self:
        cluster_id = home.get(CLUSTER_ID) or DEFAULT_CLUSTER_ID
        return await cls.connect(home.require(REDIS_URL), cluster_id)

    async def close(self) -> None:
        await self.redis.close()

    def key(self, name: str) -> str:
        return f"roost:{{{self.cluster_id}}}:{name}"

    async def send_report(self, report: Report) -> None:
        body = report.SerializeToString()
        await self.redis.command(
            "XADD", self.key("reports"), "MAXLEN", "~", MAX_REPORTS, "*", "b", body
        )

    async def read_reports(self) -> AsyncIterator[list[Report]]:
        """Stored reports and then new ones. For the leader alone, as it trims what it has read."""
        stream, after, untrimmed = self.key("reports"), "0", 0
        while True:
            entries = await self.redis.read(stream, after, _PAGE, BLOCK_MS)
            if not entries:
                continue
            yield [report for entry in entries if (report := _parse_report(entry)) is not None]
            after, untrimmed = entries[-1].id, untrimmed + len(entries)
            if untrimmed >= _TRIM_EVERY:
                await self.redis.command("XTRIM", stream, "MINID", after)
                untrimmed = 0

    async def append(
        self, batch: Batch, notices: Mapping[str, NodeBatch], dead: Collection[str] = ()
    ) -> None:
        """Store a batch and its notices, all or none. Repeating a stored batch writes nothing."""
        keys = [self.key("epoch"), self.key("log"), *(self.key(f"node:{n}") for n in notices)]
        values: list[str | bytes | int] = [batch.epoch, batch.sequence, batch.SerializeToString()]
        for node_id, node_batch in notices.items():
            kept_s = DEAD_NODE_STREAM_KEPT_S if node_id in dead else 0
            values += [node_batch.SerializeToString(), kept_s]
        reply = await self.redis.command("EVAL", _APPEND, len(keys), *keys, *values)
        if reply != b"OK":
            raise Fenced(reply.decode())

    async def read_log(self, after: int, block_ms: int = 0) -> list[Batch]:
        """The next page of the log."""
        entries = await self.redis.read(self.key("log"), f"{after}-0", _PAGE, block_ms)
        return [_parse_batch(entry) for entry in entries]

    async def follow_log(self, after: int) -> AsyncIterator[list[Batch]]:
        async for entries in self._follow(self.key("log"), after):
            yield [_parse_batch(entry) for entry in entries]

    async def follow_node(self, node_id: str) -> AsyncIterator[NodeBatch]:
        """Every notice for one raylet, in order. Only its reader trims it, so it has no gaps."""
        stream, untrimmed = self.key(f"node:{node_id}"), 0
        async for entries in self._follow(stream, 0):
            for entry in entries:
                yield NodeBatch.FromString(entry.value)
            if (untrimmed := untrimmed + len(entries)) >= _TRIM_EVERY:
                try:
                    await self.redis.command("XTRIM", stream, "MINID", entries[-1].id)
                except Unavailable:
                    continue
                untrimmed = 0

    async def write_output(self, job_id: str, data: bytes, stderr: bool) -> None:
        stream, field = self.key(f"output:{job_id}"), "e" if stderr else "o"
        await self.redis.command("XADD", stream, "MAXLEN", "~", MAX_OUTPUT_CHUNKS, "*", field, data)
        await self.redis.command("EXPIRE", stream, OUTPUT_KEPT_S)

    async def read_output(self, job_id: str, after: str, block_ms: int = 0) -> list[Output]:
        entries = await self.redis.read(self.key(f"output:{job_id}"), after or "0", 100, block_ms)
        return [Output(entry.id, entry.value, entry.field == b"e") for entry in entries]

    async def _follow(self, stream: str, after: int) -> AsyncIterator[list[Entry]]:
        last, retry = f"{after}-0", None
        while True:
            try:
                entries = await self.redis.read(stream, last, _PAGE, BLOCK_MS)
            except Unavailable as error:
                if retry is None:
                    log.warning("waiting for Redis", error=str(error))
                    retry = pauses()
                await asyncio.sleep(next(retry))
                continue
            retry = None
            if entries:
                last = entries[-1].id
                yield entries


def _parse_batch(entry: Entry) -> Batch:
    batch = Batch.FromString(entry.value)
    if batch.format > LOG_FORMAT:
        raise ClusterError(
            f"the log has format {batch.format}, and this Roost reads up to {LOG_FORMAT}"
        )
    return batch


def _parse_report(entry: Entry) -> Report | None:
    try:
        return Report.FromString(entry.value)
    except DecodeError:
        log.warning("skipped a malformed report", entry=entry.id)
        return None
