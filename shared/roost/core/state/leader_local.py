"""What only the leading GCS knows: the parts of raylets' reports that are never logged.

The leader changes this directly, and not through the fold. A new leader starts without it, and
learns it again from the next reports.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from roost.core.model.reasons import Wording
from roost.core.state.demands import (
    Backlog,
)
from roost.core.state.nodes import Lease
from roost.internal.reports_pb2 import HostedLease, TaskWait


@dataclass(slots=True)
class LastHeartbeat:
    """What the leader keeps of a raylet's latest report."""

    time_ms: int
    number: int = 0
    # True if the raylet has seen its drain, and reports nothing that still needs the node.
    cleared: bool = False
    # By lease id: what each lease is doing, which changes too often for the log.
    hosted: dict[int, HostedLease] = field(default_factory=dict)
    # By backlog id: when the oldest task that has not begun was submitted.
    oldest_us: dict[str, int] = field(default_factory=dict)
    # What keeps a draining node from leaving, in the raylet's words.
    obstacle: str = ""
    # The ids of the nodes whose objects have moved to this one.
    moved_from: frozenset[str] = frozenset()
    # The entries of `hosted` as they were sent, so that only new ones need be looked at.
    hosted_ids: dict[bytes, int] = field(default_factory=dict)
    # The node's last report without its number, if that led to no event. A repeat can be skipped.
    settled: bytes | None = None
    # The node's tasks that wait for something other than a lease, and when it said so.
    task_waits: Sequence[TaskWait] = ()
    task_waits_ms: int = 0
    # How many nodes have been declared dead because they and this one were cut off.
    cut_offs_outlived: int = 0
    # The ids of the node's jobs whose drivers may yet reconnect.
    drivers_away: Sequence[str] = ()
    # The node's last sample, as a serialised NodeUse, and when it came.
    use: bytes = b""
    use_ms: int = 0


@dataclass
class LeaderLocalState:
    """What only the leader knows, because heartbeats are never logged."""

    # When the leader last checked its deadlines, and when it last heard from the autoscaler.
    tick_ms: int | None = None
    autoscaler_ms: int = 0
    # When a review is due even if no event comes.
    review_ms: int | None = None
    # When the drains that make room for a guarantee are called off, if they have not ended.
    guarantee_drains_lapse_ms: int | None = None
    # No search for victims is made before this time, as the last was long.
    victim_search_ms: int = 0
    # The searches that found nothing, while others still wait for their turn.
    fruitless_searches: frozenset[Hashable] = frozenset()
    nodes: dict[str, LastHeartbeat] = field(default_factory=dict)
    # By node id: the ids of the nodes that it cannot reach, and since when it has said so.
    unreachable: dict[str, dict[str, int]] = field(default_factory=dict)
    # What waiting work is told while the store is full and nothing in it can be freed.
    store_full: Wording | None = None
    # Until when the cluster counts as being stopped. Work that moved from an instance to the head
    # meanwhile would end again with the head, and so use a second restart.
    stopping_until_ms: int = 0
    # False if no raylet has use for another's death, as in a simulation. Telling each would take
    # time in proportion to the square of the nodes.
    announces_deaths: bool = True
    # The ids of the job leases that their hosts have reported, and whose tries may have to start.
    ready_job_leases: set[int] = field(default_factory=set)

    def withholds_grants(self, now_ms: int) -> bool:
        """True if nothing may be placed, as the store is full or the cluster is being stopped."""
        return self.store_full is not None or now_ms < self.stopping_until_ms

    def oldest_us(self, backlog: Backlog) -> int | None:
        """Return when the oldest task of a backlog that has not begun was submitted, if known."""
        heartbeat = self.nodes.get(backlog.home_id)
        return heartbeat.oldest_us.get(backlog.id) if heartbeat else None

    def may_own_objects_of(self, node_id: str, creator_id: str) -> bool:
        """True if a node has objects of that creator, or has yet to report to this leader."""
        heartbeat = self.nodes.get(node_id)
        return heartbeat is None or not heartbeat.number or creator_id in heartbeat.moved_from

    def of(self, lease: Lease) -> HostedLease:
        """Return what a lease's host last reported of it, or an empty entry."""
        heartbeat = self.nodes.get(lease.node_id)
        return (heartbeat.hosted.get(lease.id) if heartbeat else None) or HostedLease()
