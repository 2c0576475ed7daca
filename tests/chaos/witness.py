"""Reads every batch straight from Redis before it is trimmed, and checks the fold of each."""

import asyncio
import queue
import threading
from collections import Counter

from roost.core.fold import apply_batch
from roost.core.state.cluster import State
from roost.store.cluster_store import ClusterStore
from roost.store.log import Log
from tests.virtual import invariants

_ONCE_EACH = ("group_created", "job_started", "actor_created", "instance_launched", "node_joined")


class Witness:
    """An independent reader of the log, with its own folded state and a count of events by kind.

    It keeps what it has read when Redis loses that, and fails if a heal brings back less.
    """

    def __init__(self, redis_url, cluster_id):
        self.state = State()
        self.events = Counter()
        self.heals = 0
        self._seen = set()
        self._epoch = self._last_epoch = 0
        # (sequence, epoch): no later batch may be of an earlier epoch.
        self._fence = 0, 0
        self._batches = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.store = ClusterStore(redis_url, cluster_id)
        self.log = Log(self.store)
        self._following = asyncio.run_coroutine_threadsafe(self._follow(), self._loop)

    def ask(self, coroutine):
        """Run a coroutine on the witness's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def epoch(self):
        return int(self.ask(self.store.redis.command("GET", self.store.key("epoch"))))

    def note_fence(self):
        """Require that no batch after the log's present end has an epoch before the present one."""
        epoch = self.epoch()
        self._fence = self.ask(self.log.end()), epoch

    def current(self):
        """Fold up to the end of the log, and return the state."""
        self.fold_to(self.ask(self.log.end()))
        return self.state

    def fold_to(self, sequence):
        while self.state.sequence < sequence:
            if self._following.done():
                self._following.result()
            batch = self._batches.get(timeout=30)
            self._check(batch)
            apply_batch(self.state, batch)
            invariants.check(self.state, batch)

    def fresh_fold(self, sequence):
        """Return the state at `sequence` as a new GCS would fold it, from the last snapshot.

        Return None if that snapshot is already past `sequence`.
        """
        state = self.ask(self.log.start())
        while state.sequence < sequence:
            batches = self.ask(self.log.read(state.sequence))
            assert batches, f"the GCS answered from batch {sequence}, which the log lacks"
            for batch in batches[: sequence - state.sequence]:
                apply_batch(state, batch)
        return state if state.sequence == sequence else None

    def close(self):
        self.ask(self._end())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _end(self):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
            await asyncio.wait([task])
        await self.store.close()

    async def _follow(self):
        async for batches in self.log.follow(0):
            for batch in batches:
                self._batches.put(batch)

    def _check(self, batch):
        if batch.sequence > self._fence[0]:
            self._epoch = max(self._epoch, self._fence[1])
        assert batch.epoch >= self._epoch, f"a replaced leader wrote batch {batch.sequence}"
        if batch.HasField("store_healed"):
            assert batch.epoch > self._last_epoch, f"batch {batch.sequence} heals in an old epoch"
            self.heals += 1
        self._epoch = self._last_epoch = batch.epoch
        assert batch.time_ms >= self.state.date_ms, f"batch {batch.sequence} is dated too early"
        for event in batch.events:
            kind = event.WhichOneof("kind")
            self.events[kind] += 1
            if kind in _ONCE_EACH:
                key = kind, getattr(event, kind).id
                assert key not in self._seen, f"{key} is in the log twice"
                self._seen.add(key)
