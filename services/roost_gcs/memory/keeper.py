"""Keeps the cluster's data within Redis' memory, for the GCS leader.

A few times a second it measures Redis, stores the `budgets`, and cuts the output and history that
exceed them. If Redis stays full, it has the core place nothing, and limits the new work that is
logged. Everything else goes on, so work can always be ended.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import structlog

from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State
from roost.internal.calls_pb2 import Call
from roost.store.cluster_store import ClusterStore
from roost.store.log import Log
from roost.store.memory import (
    Budgets,
    Memory,
    appended_bytes,
    kept_history_bytes,
    measure_memory,
    store_budgets,
)
from roost.store.outages import memory_full
from roost.store.output.logs import fit_output, output_bytes
from roost.store.task_records import fit_task_records, task_records_bytes
from roost_gcs.memory.budgets import Usage, largest_budgets, next_budgets, oldest_within

# How much new work, by the size of its calls, a leader takes on each time that Redis is full.
NEW_WORK_BYTES = 2**20
_CHECK_EVERY_S = 0.25
# While there is data to cut, Redis counts as full only once it has been so for this long.
_CUTTING_TIMEOUT_S = 1.0
# Snapshots keep the history near its budget. It is cut here only if it exceeds that by this factor.
_HISTORY_SLACK = 1.5
# The calls that add to the state without replacing a part of it.
_CALLS_FOR_NEW_WORK = ("start_job", "create_actor", "create_group", "request_resources")

log = structlog.get_logger()


class MemoryKeeper:
    """The keeper of Redis' memory for one term of leadership.

    The history may take `history_bytes` at most. `limit_history` is given each new budget for it.
    """

    def __init__(
        self,
        store: ClusterStore,
        state: State,
        epoch: int,
        history_bytes: int,
        limit_history: Callable[[int], None],
    ) -> None:
        self._store, self._state, self._epoch = store, state, epoch
        self._limit_history = limit_history
        self._largest = largest_budgets(history_bytes)
        self._budgets: Budgets | None = None
        self._full_since_s: float | None = None
        self._new_work_bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._dead_nodes_cleared: set[str] = set()

    def uploads_budget_bytes(self) -> int:
        return (self._budgets or self._largest).uploads_bytes

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            await self.check()

    async def check(self) -> None:
        """Measure Redis, bring the budgets up to date, and cut what exceeds them."""
        memory, usage = await measure_memory(self._store), Usage(0, 0)
        if memory.limit_bytes or memory.is_full:
            usage = Usage(
                await kept_history_bytes(self._store),
                await output_bytes(self._store),
                await task_records_bytes(self._store),
            )
        budgets = next_budgets(self._largest, self._budgets or self._largest, memory, usage)
        if budgets != self._budgets:
            await store_budgets(self._store, self._epoch, budgets)
            self._budgets = budgets
            self._limit_history(budgets.history_bytes)
        is_cutting = await self._cut(memory, budgets, usage)
        if not memory.is_full:
            self._full_since_s = None
            self._note_room()
            return
        await self._drop_dead_nodes_notices()
        if self._full_since_s is None:
            self._full_since_s = time.monotonic()
        if not is_cutting or time.monotonic() - self._full_since_s >= _CUTTING_TIMEOUT_S:
            self._note_full()

    def update_state(self) -> bool:
        """Record in the state whether Redis is full, and return True if that is a change.

        Only the leader's loop may call it, between turns.
        """
        words = None
        if not self._has_room.is_set():
            outage = memory_full(f"Redis at {self._store.redis.address}")
            words = Wording(outage.detail, outage.fix)
        has_changed = words != self._state.leader_local.store_full
        self._state.leader_local.store_full = words
        return has_changed

    async def wait_to_admit(self, calls: Sequence[Call]) -> None:
        """Wait until these calls of a raylet may be decided. Refusing them would lose work."""
        while not self._admits(calls):
            await self._has_room.wait()

    def admit(self, call: Call) -> None:
        """Raise `Refused` unless this call of a client may be decided."""
        if not self._admits([call]):
            outage = memory_full(f"Redis at {self._store.redis.address}")
            raise Refused(RefusalCode.RESOURCE_EXHAUSTED, str(outage))

    def _admits(self, calls: Sequence[Call]) -> bool:
        """True unless Redis is full, and the calls add more than is left of `NEW_WORK_BYTES`."""
        if self._has_room.is_set():
            return True
        adding = (call for call in calls if call.WhichOneof("kind") in _CALLS_FOR_NEW_WORK)
        total_bytes = self._new_work_bytes + sum(call.ByteSize() for call in adding)
        if total_bytes > NEW_WORK_BYTES:
            return False
        self._new_work_bytes = total_bytes
        return True

    async def _cut(self, memory: Memory, budgets: Budgets, usage: Usage) -> bool:
        """Cut the output, records and history that exceed their budgets. True if any did."""
        cuts_output = usage.output_bytes > budgets.output_bytes
        if cuts_output:
            await fit_output(self._store, budgets.output_bytes)
        cuts_tasks = usage.tasks_bytes > budgets.tasks_bytes
        if cuts_tasks:
            await fit_task_records(self._store, budgets.tasks_bytes)
        if memory.is_full:
            cuts_history = usage.history_bytes > budgets.history_bytes
        else:
            is_lowered = budgets.history_bytes < self._largest.history_bytes
            is_far_over = usage.history_bytes > budgets.history_bytes * _HISTORY_SLACK
            cuts_history = is_lowered and is_far_over
        # If the log since the last snapshot is too long, the lower budget makes another one due.
        stored_log = Log(self._store)
        if cuts_history and (snapshots := await stored_log.snapshots()):
            log_bytes = await appended_bytes(self._store)
            base = oldest_within(snapshots, log_bytes, budgets.history_bytes)
            await stored_log.trim(self._epoch, base)
        return cuts_output or cuts_tasks or cuts_history

    async def _drop_dead_nodes_notices(self) -> None:
        dead = set(self._state.nodes.past)
        for node_id in dead - self._dead_nodes_cleared:
            await self._store.drop_notices(node_id)
        self._dead_nodes_cleared = dead

    def _note_full(self) -> None:
        if self._has_room.is_set():
            log.warning("Redis is full, so no work is placed")
            self._has_room.clear()
            self._new_work_bytes = 0

    def _note_room(self) -> None:
        if not self._has_room.is_set():
            log.info("Redis has room again")
            self._has_room.set()
