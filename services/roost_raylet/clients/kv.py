"""The cluster's key-value store, which Ray's libraries use to pass code and addresses to workers.

The head's raylet has every entry in memory, and other raylets pass their processes' questions on to
it. So users' values reach neither Redis nor the log, and a fault of Redis or the GCS loses none.

A job whose driver is on another node outlives the head. That home therefore keeps a copy of the
job's entries, and a new head collects the copies before it answers its first question.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.internal.calls_pb2 import Call
from roost.rpc.leader_client import LeaderClient
from roost_raylet.background import Background
from roost_raylet.links.peers import NodeGone, PeerFault, Peers

KV_BYTES = 256 * 2**20
# Each entry counts as at least this much, which bounds their number too.
_MIN_CHARGED_BYTES = 1024
# Less than a process waits for an answer, so that it hears the cause.
_HEAD_TIMEOUT_S = 100.0
_RETRY_S = 0.2


class KvTable:
    """The entries that one node has: all of them on the head, and copies on any other node."""

    def __init__(self, on_new_job: Callable[[str], object]) -> None:
        self.entries: dict[p.KvKey, p.KvEntry] = {}
        self._on_new_job = on_new_job
        # A job stays in here until it ends, even with no entries, so it is announced only once.
        self._bytes_by_job: Counter[str] = Counter()

    def set(self, key: p.KvKey, entry: p.KvEntry | None) -> p.KvEntry | None:
        """Store an entry, or with None delete the key. Return the entry that was there."""
        if old := self.entries.pop(key, None):
            self._bytes_by_job[old.job_id] -= _charged_bytes(old)
        if entry:
            if entry.job_id not in self._bytes_by_job:
                self._on_new_job(entry.job_id)
            self.entries[key] = entry
            self._bytes_by_job[entry.job_id] += _charged_bytes(entry)
        return old

    def matching(self, key: p.KvKey, by_prefix: bool) -> list[p.KvKey]:
        """Return the key if it has an entry, or else all keys in its namespace that it starts."""
        if not by_prefix:
            return [key] if key in self.entries else []
        return [each for each in self.entries if each[0] == key[0] and each[1].startswith(key[1])]

    def why_full(self, entry: p.KvEntry) -> str:
        """Return why there is no room for an entry, or "" if there is."""
        used_bytes, old = self._bytes_by_job.total(), self.entries.get(entry.key)
        if used_bytes - (_charged_bytes(old) if old else 0) + _charged_bytes(entry) <= KV_BYTES:
            return ""
        job_id, job_bytes = next(iter(self._bytes_by_job.most_common(1)), (entry.job_id, 0))
        return (
            f"the key-value store has no room for {_charged_bytes(entry):,} bytes: {used_bytes:,} "
            f"of its {KV_BYTES:,} are in use, {job_bytes:,} of them by job {job_id}. Delete keys, "
            "end that job, or pass large data as objects"
        )

    def end_job(self, job_id: str) -> None:
        if self._bytes_by_job.pop(job_id):
            self.entries = {k: each for k, each in self.entries.items() if each.job_id != job_id}


class KvStore:
    """This node's part of the store."""

    def __init__(
        self, peers: Peers, leader: LeaderClient, background: Background, is_head: bool
    ) -> None:
        self._peers = peers
        self._leader = leader
        self._background = background
        self._table = KvTable(lambda job_id: background.spawn(self._delete_at_end(job_id)))
        self._head: p.NodeRef = peers.me if is_head else ""
        self._has_collected = False
        self._collecting = asyncio.Lock()

    async def ask_head(self, question: p.KvQuestion) -> p.Answer:
        """Return the head's answer to a process's question. If the head dies, ask the next."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_TIMEOUT_S):
                while True:
                    try:
                        if head := self._head or await self._find_head():
                            return await self._peers.ask(head, question)
                    except PeerFault as fault:
                        return p.Refusal(str(fault))
                    except NodeGone:
                        self._head = ""
                    await asyncio.sleep(_RETRY_S)
        return p.Refusal(
            f"the key-value store gave no answer in {_HEAD_TIMEOUT_S:.0f} s: it is on the head, "
            "which is down or cannot reach the GCS"
        )

    async def answer(self, question: p.KvQuestion) -> p.Answer:
        """Answer as the head. A change is answered once every copy of it is up to date."""
        await self._collect_copies()
        table = self._table
        if isinstance(question, p.KvGet):
            found = table.entries.get(question.key)
            return p.KvValue(found.value if found else None)
        if isinstance(question, p.KvList):
            return p.KvKeys([key for _, key in table.matching(question.key, question.by_prefix)])
        if isinstance(question, p.KvDelete):
            keys = table.matching(question.key, question.by_prefix)
            await self._change(dict.fromkeys(keys))
            return p.KvCount(len(keys))
        entry = question.entry
        existed = entry.key in table.entries
        if question.overwrite or not existed:
            if problem := table.why_full(entry):
                return p.Refusal(problem)
            await self._change({entry.key: entry})
        return p.KvCount(int(existed))

    def on_copy(self, head: p.NodeRef, copy: p.KvCopy) -> None:
        self._table.set(copy.key, copy.entry)

    async def list_copies(self, question: p.ListKvCopies) -> p.KvEntries:
        return p.KvEntries(list(self._table.entries.values()))

    async def _change(self, changes: dict[p.KvKey, p.KvEntry | None]) -> None:
        """Apply changes, and wait until the homes of the old and new entries have them too.

        All is sent before the first wait, so a home gets concurrent changes in the table's order.
        """
        told: dict[p.NodeRef, None] = {}
        for key, new in changes.items():
            old = self._table.set(key, new)
            copies = {old.home: None} if old else {}
            for home, copy in (copies | ({new.home: new} if new else {})).items():
                if home and home != self._peers.me:
                    self._peers.send(home, p.KvCopy(key, copy))
                    told[home] = None
        for home in told:
            with contextlib.suppress(NodeGone):
                await self._peers.ask(home, p.Ping())

    async def _collect_copies(self) -> None:
        """Take over, once, the entries that jobs on other nodes stored with an earlier head."""
        async with self._collecting:
            if self._has_collected:
                return
            for node in (await self._leader.call(Call(list_homes=True))).status.nodes:
                if not node.head:
                    with contextlib.suppress(NodeGone):
                        home = p.node_ref(node.id, node.address)
                        for entry in (await self._peers.ask(home, p.ListKvCopies())).entries:
                            self._table.set(entry.key, entry)
            self._has_collected = True

    async def _find_head(self) -> p.NodeRef:
        """Ask the GCS for the head, and remember it. Return "" if there is none at present."""
        nodes = (await self._leader.call(Call(list_homes=True))).status.nodes
        self._head = next((p.node_ref(node.id, node.address) for node in nodes if node.head), "")
        return self._head

    async def _delete_at_end(self, job_id: str) -> None:
        """Delete a job's entries when it has ended, which it may have before they arrived."""
        while True:
            # It is refused only while this node has too many calls open.
            with contextlib.suppress(Refused):
                await self._leader.call(Call(wait_job=job_id))
                break
            await asyncio.sleep(_RETRY_S)
        self._table.end_job(job_id)


def _charged_bytes(entry: p.KvEntry) -> int:
    return max(sum(map(len, entry.key)) + len(entry.value), _MIN_CHARGED_BYTES)
