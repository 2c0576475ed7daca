"""How a node leaves on purpose: after a drain, at the drain's deadline, or on SIGTERM."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import structlog

from roost.core.state.nodes import NodeState
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import NodeNotice
from roost.internal.reports_pb2 import NodeReport
from roost.protocol import id_of
from roost_raylet.clients.client import HomeParts
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.host.leases import Host
from roost_raylet.leaving.handover import POLL_S, Handover
from roost_raylet.links.peers import Peers
from roost_raylet.processes.forks import Forks

# After a drain's deadline. The GCS declares the node dead a little later.
_LAST_HANDOVER_S = 50.0
# The end of a preemption's grace is kept for what the work made last.
_LAST_SHARE_OF_GRACE, _LAST_OF_GRACE_S = 0.25, 3.0
_FLUSH_TIMEOUT_S = 2.0
# So that an idle drain which failed is not started again at once.
_PINNED_AFTER_FAILURE_S = 60.0
_UNFINISHED = "tasks or calls that were submitted there have not finished"

log = structlog.get_logger()


class _Deadline(NamedTuple):
    """In the loop's time."""

    evict_at_s: float
    leave_at_s: float
    cause_code: Cause.Code.ValueType


_NO_DEADLINE = _Deadline(math.inf, math.inf, Cause.STOPPED)


class Departure:
    def __init__(
        self,
        home: HomeParts,
        host: Host,
        peers: Peers,
        forks: Forks,
        reporter: Reporter,
        start_handover: Callable[[], Handover],
    ) -> None:
        # It was asked to go, so it must not join again.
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
        """Why this node leaves, if it does so by itself."""
        return Cause(code=self._deadline.cause_code)

    def on_notice(self, notice: NodeNotice) -> None:
        """This node's own, while it is not dead."""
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
        """It starts at once, as the GCS may be away."""
        self.is_final, self._grace_ends_s = True, self._now_s() + grace_s
        last_s = min(grace_s * _LAST_SHARE_OF_GRACE, _LAST_OF_GRACE_S)
        self._shorten(_Deadline(self._grace_ends_s - last_s, self._grace_ends_s, Cause.PREEMPTED))
        self._begin()
        self._reporter.urgent()

    def describe(self, report: NodeReport) -> None:
        home, handover = self._home, self._handover
        if handover:
            report.holds_objects = not handover.is_complete
            obstacle = handover.obstacle
        else:
            report.holds_objects = bool(
                home.blobs.primary_copies or home.creations.actors or home.objects.needed_elsewhere
            )
            in_back_off = report.holds_objects and self._now_s() < self._pinned_until_s
            obstacle = self._last_obstacle if in_back_off else ""
        report.pinned = bool(obstacle) or home.tasks.any_unfinished
        report.obstacle = _UNFINISHED if handover and home.tasks.any_unfinished else obstacle
        if self._grace_ends_s is not None:
            report.preempted_within_ms = max(int(1000 * (self._grace_ends_s - self._now_s())), 0)

    async def until_left(self) -> None:
        """Returns when the raylet should go by itself. It is the GCS that ends any other drain."""
        while not ((handover := self._handover) and self._is_due(handover)):
            await self._begun.wait()
            await asyncio.sleep(POLL_S)
        self._host.evict(Cause(code=self._deadline.cause_code, node_id=id_of(self._peers.me)))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline.leave_at_s):
                await self._forks.end_children()
                await handover.finish()
                # The last results, and which tasks never began, must reach their homes.
                async with asyncio.timeout(_FLUSH_TIMEOUT_S):
                    await self._peers.flush()
        if not handover.is_complete:
            cause = handover.failure or "time ran out"
            log.warning("leaving with objects that were not handed over", cause=cause)

    def _is_due(self, handover: Handover) -> bool:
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
        first = min(self._deadline, other)
        leave_at_s = min(self._deadline.leave_at_s, other.leave_at_s)
        self._deadline = first._replace(leave_at_s=leave_at_s)
