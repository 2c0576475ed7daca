"""Decides when a node leaves on purpose: after a drain, at the drain's deadline, or on SIGTERM.

It starts and cancels the handover, tells the GCS in each report what still keeps the node, and at a
deadline evicts the node's leases.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import structlog

from roost.core.model.states import NodeState
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import NodeNotice
from roost.internal.reports_pb2 import NodeReport
from roost.protocol import id_of
from roost_raylet.clients.client import HomeParts
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.host.leases import Host
from roost_raylet.leaving.handover import POLL_S, Handover
from roost_raylet.links.peers import Peers
from roost_raylet.processes.forks import ForkClient

# How long the handover may go on after a drain's deadline. The GCS declares the node dead a little
# later.
_LAST_HANDOVER_S = 50.0
# Work is evicted before a preemption's grace ends, to leave time for handing over its last results.
_LAST_SHARE_OF_GRACE, _LAST_OF_GRACE_S = 0.25, 3.0
_FLUSH_TIMEOUT_S = 2.0
# A drained node that is still in use begins to move its objects this long before its deadline.
_MOVE_BEFORE_DEADLINE_S = 60.0
# A node reports itself pinned for this long after a failed drain, so that it is not drained for
# idleness again at once.
_PINNED_AFTER_FAILURE_S = 60.0
_UNFINISHED = "tasks or calls that were submitted there have not finished"

log = structlog.get_logger()


class _Deadline(NamedTuple):
    """When a node must end its work and when it must go, in the loop's time, and why."""

    evict_at_s: float
    leave_at_s: float
    cause_code: Cause.Code.ValueType


_NO_DEADLINE = _Deadline(math.inf, math.inf, Cause.STOPPED)


class Departure:
    """The state of this node's drain or preemption, if it has one."""

    def __init__(
        self,
        home: HomeParts,
        host: Host,
        peers: Peers,
        forks: ForkClient,
        reporter: Reporter,
        start_handover: Callable[[], Handover],
    ) -> None:
        # True once the node has been asked to go, so that its raylet must not join again.
        self.is_final = False
        self._home = home
        self._host = host
        self._peers = peers
        self._forks = forks
        self._reporter = reporter
        self._start_handover = start_handover
        self._now_s = asyncio.get_running_loop().time
        self._handover: Handover | None = None
        self._deadline = _NO_DEADLINE
        self._grace_ends_s: float | None = None
        self._pinned_until_s = 0.0
        # What made the last drain that was called off fail.
        self._last_obstacle = ""
        self._begun = asyncio.Event()

    @property
    def cause(self) -> Cause:
        """Why the node is going, when it is not the GCS that ended it."""
        return Cause(code=self._deadline.cause_code)

    def is_staying_for_now(self, has_drivers: bool) -> bool:
        """True if the node is in use, and nothing will make it go soon.

        Its objects are then safest where they are, as their lineage cannot move, and the crash of a
        receiver could take them from the work here.
        """
        is_in_use = has_drivers or self._host.has_leases or self._home.tasks.any_unfinished
        left_s = self._deadline.evict_at_s - self._now_s()
        return is_in_use and self._grace_ends_s is None and left_s > _MOVE_BEFORE_DEADLINE_S

    def on_notice(self, notice: NodeNotice) -> None:
        """Begin or cancel the handover, on a notice that this node is draining or alive."""
        if notice.state == NodeState.DRAINING:
            self.is_final |= not notice.idle
            self._begin()
            if notice.HasField("deadline_in_ms"):
                due_s = self._now_s() + notice.deadline_in_ms / 1000
                code = Cause.DRAIN_DEADLINE_PASSED
                self._shorten(_Deadline(due_s, due_s + _LAST_HANDOVER_S, code))
        elif (handover := self._handover) and self._grace_ends_s is None:
            if handover.obstacle:
                self._last_obstacle = handover.obstacle
                self._pinned_until_s = self._now_s() + _PINNED_AFTER_FAILURE_S
            handover.cancel()
            self._handover, self._deadline, self.is_final = None, _NO_DEADLINE, False
            self._begun.clear()

    def preempt(self, grace_s: float) -> None:
        """Begin to leave within `grace_s`. This does not wait for the GCS, which may be away."""
        self.is_final, self._grace_ends_s = True, self._now_s() + grace_s
        last_s = min(grace_s * _LAST_SHARE_OF_GRACE, _LAST_OF_GRACE_S)
        self._shorten(_Deadline(self._grace_ends_s - last_s, self._grace_ends_s, Cause.PREEMPTED))
        self._begin()
        self._reporter.urgent()

    def describe(self, report: NodeReport) -> None:
        """Add to a report what keeps this node from leaving."""
        home, handover = self._home, self._handover
        if handover:
            report.has_objects = not handover.is_complete
            obstacle = handover.obstacle
        else:
            report.has_objects = bool(
                home.blobs.primary_copies or home.creations.actors or home.objects.needed_elsewhere
            )
            in_back_off = report.has_objects and self._now_s() < self._pinned_until_s
            obstacle = self._last_obstacle if in_back_off else ""
        report.pinned = bool(obstacle) or home.tasks.any_unfinished
        report.obstacle = _UNFINISHED if handover and home.tasks.any_unfinished else obstacle
        if self._grace_ends_s is not None:
            report.preempted_within_ms = max(int(1000 * (self._grace_ends_s - self._now_s())), 0)

    async def until_left(self) -> None:
        """Return when the raylet must go by itself, with its work ended and handed over.

        That is at a deadline, or when a preempted node has nothing left. The GCS ends any other
        drain.
        """
        while not ((handover := self._handover) and self._is_due(handover)):
            await self._begun.wait()
            await asyncio.sleep(POLL_S)
        self._host.evict(Cause(code=self._deadline.cause_code, node_id=id_of(self._peers.me)))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline.leave_at_s):
                await self._forks.end_children()
                # Bundles here are granted leases to the last. A task that is pushed under one as
                # this node goes gets no answer, and would otherwise use a retry.
                if self._host.have_all_exited:
                    self._peers.announce_work_ended()
                await handover.finish()
                # The last results, and which tasks never began, must reach their homes.
                async with asyncio.timeout(_FLUSH_TIMEOUT_S):
                    await self._peers.flush()
        if not handover.is_complete:
            cause = handover.failure or "time ran out"
            log.warning("leaving with objects that were not handed over", cause=cause)

    def _is_due(self, handover: Handover) -> bool:
        """True if the deadline has come, or the node is preempted and has nothing left to do."""
        if self._now_s() >= self._deadline.evict_at_s:
            return True
        return (
            self._grace_ends_s is not None
            and not (self._host.is_busy or self._home.tasks.any_unfinished)
            and handover.is_complete
        )

    def _begin(self) -> None:
        self._handover = self._handover or self._start_handover()
        self._begun.set()

    def _shorten(self, other: _Deadline) -> None:
        """Take the earlier of each time in the present deadline and another."""
        first = min(self._deadline, other)
        leave_at_s = min(self._deadline.leave_at_s, other.leave_at_s)
        self._deadline = first._replace(leave_at_s=leave_at_s)
