"""Counts launches, jobs' retries, preemptions, and the times to place work and to append.

The GCS leader counts. The totals are stored in Redis, so that they outlive the leader.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NoReturn

from roost.core.model.causes import gave_way
from roost.core.model.event_kinds import for_every_kind
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Event
from roost.metrics.series import (
    APPEND,
    FAILURES,
    JOB_RETRIES,
    LAUNCHES,
    OTHER_TYPES,
    PLACEMENT,
    PREEMPTIONS,
    type_labels,
)
from roost.store.cluster_store import ClusterStore
from roost.store.metric_totals import Totals, load_totals, store_totals
from roost.system.errors import Unavailable

# If a leader dies, what it counted since it last stored is lost.
STORE_EVERY_S = 1.0

# By kind of event: the counter that it raises, or None for a placement, and the field that has the
# node type, the demand's or lease's id, or the number of a try.
_COUNTED: dict[str, tuple[str | None, str]] = for_every_kind(
    {
        "lease_granted": (None, "demand_id"),
        "group_placed": (None, "id"),
        "instance_launched": (LAUNCHES, "node_type"),
        "type_backed_off": (FAILURES, "node_type"),
        "try_started": (JOB_RETRIES, "try_number"),
        "preemption_started": (PREEMPTIONS, "id"),
    },
    # No counter follows these. The gauges are read from the state.
    ignored="""nominations_set move_planned move_ended
        spec_applied autoscaler_changed node_joined node_refused node_use_changed
        drain_started drain_called_off node_died job_started job_ended floor_set backlog_changed
        backlog_ended reason_changed preference_dropped hold_started hold_ended work_observed
        actor_created actor_scheduled actor_started actor_restarting actor_died actor_adopted
        group_created group_removed bundle_freed group_yielded lease_lent lease_recalled
        lease_revoked lease_ended lease_preparing lease_blocked instance_earmarked instance_delayed
        instance_stopping instance_stop_failed instance_ended job_requeued launches_deferred
        actor_unscheduled job_deleted job_failed preemption_called_off""",
)


class Counters:
    """The counters of one term of leadership.

    Only totals that have been stored are shown, so no counter goes back after a failover.
    """

    def __init__(self, store: ClusterStore, state: State, epoch: int) -> None:
        self._store, self._state, self._epoch = store, state, epoch
        self._unstored: Totals = defaultdict(float)
        self._totals: Totals | None = None
        self._is_stored = True
        # The totals that were last stored, and so may have been shown.
        self.shown: Totals = {}
        self._storing = asyncio.Lock()

    def appended(self, events: Iterable[Event], took_s: float) -> None:
        """Count the events of a batch whose append took `took_s`."""
        state = self._state
        APPEND.observe(self._unstored, "", took_s)
        placed: Counter[str] = Counter()
        for event in events:
            kind = event.WhichOneof("kind")
            if kind in _COUNTED:
                counter, key_field = _COUNTED[kind]
                key = getattr(getattr(event, kind), key_field)
                if counter is None:
                    placed[key] += 1
                elif counter == PREEMPTIONS:
                    # A group counts once, whatever runs in it.
                    lease = state.leases.get(key)
                    self._unstored[counter, ""] += not (lease and lease.bundle)
                elif counter != JOB_RETRIES:
                    self._unstored[counter, key] += 1
                elif key > 1 and not gave_way(state.jobs[event.try_started.job_id].cause):
                    self._unstored[counter, ""] += 1
        waits: Counter[tuple[str, int]] = Counter()
        for id, times in placed.items():
            if demand := state.demand(id):
                waits[demand.kind, max(state.time_ms - demand.waiting_since_ms, 0)] += times
        for (demand_kind, waited_ms), times in waits.items():
            PLACEMENT.observe(self._unstored, demand_kind, waited_ms / 1000, times)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(STORE_EVERY_S)
            with contextlib.suppress(Unavailable):
                await self.totals()

    async def totals(self) -> Totals:
        """Store what has been counted, and return the totals. Raises `Unavailable` and `Fenced`."""
        async with self._storing:
            if self._totals is None:
                self._totals = await load_totals(self._store)
            if self._unstored:
                self._totals, self._is_stored = self._add_unstored(self._totals), False
                self._unstored.clear()
            if not self._is_stored:
                await store_totals(self._store, self._epoch, self._totals)
                self._is_stored = True
            self.shown = self._totals
            return self._totals

    def _add_unstored(self, old: Totals) -> Totals:
        """Return the old totals plus the new counts.

        The counters of node types that have gone are left out, as they would otherwise pile up.
        """
        labels = type_labels(self._state.spec.types)
        totals, shown = dict(old), set(labels.values())
        for key, number in self._unstored.items():
            if key[0] in (LAUNCHES, FAILURES):
                key = key[0], labels.get(key[1], OTHER_TYPES)
            totals[key] = totals.get(key, 0) + number
        return {
            k: n for k, n in totals.items() if k[0] not in (LAUNCHES, FAILURES) or k[1] in shown
        }
