"""What happened to a workload, in a simulation or in a real cluster's log, and sums over that.

Times are milliseconds from the start.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from roost.core.bill.meter import Meter
from roost.core.bill.spend import Bill
from roost.core.model.quantities import MEMORY
from roost.core.model.shapes import Shape
from roost.core.model.spec import DEFAULT_QUEUE, UNKNOWN_MEMORY
from roost.core.state.cluster import State
from roost.core.state.nodes import Node
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Batch, LoggedReason

# An amount that lasts from one time to another, or with None to the end.
Span = tuple[int, int | None, int]


@dataclass(slots=True)
class NodeStay:
    """The time that one node spent in the cluster."""

    id: str
    node_type: str
    offer: Mapping[str, int]
    joined_ms: int
    left_ms: int | None = None
    # True if it left because its work was moved.
    emptied: bool = False


@dataclass(slots=True)
class WorkRun:
    """One task, or one bundle of one copy of a group, that started."""

    demand: str
    shape: Shape
    arrived_ms: int
    start_ms: int
    end_ms: int | None = None
    node_id: str = ""
    # The resource and index of each device.
    devices: Sequence[tuple[str, int]] = ()
    copy: int | None = None
    bundle: int | None = None
    # True if it ended because it gave way, and if it starts an earlier such run again.
    preempted: bool = False
    is_rerun: bool = False
    queue: str = DEFAULT_QUEUE


class NeverRan(NamedTuple):
    """Some tasks or groups of one entry that did not start, and why they last waited."""

    demand: str
    times: int
    arrived_ms: int
    # None if they still waited at the end.
    withdrawn_ms: int | None
    reason: LoggedReason
    queue: str


class WaitSummary(NamedTuple):
    """How long the tasks and groups that started had waited."""

    started: int = 0
    mean_ms: float = 0
    p95_ms: int = 0
    longest_ms: int = 0


@dataclass
class Outcome:
    """All that is shown of one run."""

    end_ms: int
    nodes: list[NodeStay]
    bill: Bill
    runs: list[WorkRun] = field(default_factory=list)
    never_ran: list[NeverRan] = field(default_factory=list)
    # True if the run was so large that the leader and the autoscaler skipped some changes.
    paced: bool = False

    def waits(self) -> WaitSummary:
        return _summary([run.start_ms - run.arrived_ms for run in self._first_runs()])

    def waits_by_demand(self) -> dict[str, WaitSummary]:
        return self._waits_by(lambda each: each.demand)

    def waits_by_queue(self) -> dict[str, WaitSummary]:
        return self._waits_by(lambda each: each.queue)

    def _waits_by(self, name_of: Callable[[WorkRun | NeverRan], str]) -> dict[str, WaitSummary]:
        waits: dict[str, list[int]] = {name_of(each): [] for each in self.never_ran}
        for run in self._first_runs():
            waits.setdefault(name_of(run), []).append(run.start_ms - run.arrived_ms)
        return {name: _summary(each) for name, each in waits.items()}

    def preemptions(self) -> Counter[str]:
        """Return how often the tasks or groups of each demand were stopped."""
        return Counter(run.demand for run in self.runs if run.preempted and not run.bundle)

    def waiting(self) -> Iterator[Span]:
        yield from ((run.arrived_ms, run.start_ms, 1) for run in self.runs if not run.bundle)
        yield from ((each.arrived_ms, each.withdrawn_ms, each.times) for each in self.never_ran)

    def used(self, resource: str) -> Iterator[Span]:
        return ((run.start_ms, run.end_ms, run.shape.amount(resource)) for run in self.runs)

    def offered(self, resource: str) -> Iterator[Span]:
        return ((n.joined_ms, n.left_ms, n.offer.get(resource, 0)) for n in self.nodes)

    def use(self) -> dict[str, float]:
        """Return the part of each resource that work held, over all the time that it was offered.

        Memory is left out if some node is only assumed to have enough.
        """
        names = {name for node in self.nodes for name in node.offer}
        names &= {name for shape in {run.shape for run in self.runs} for name, _ in shape.amounts}
        if any(node.offer.get(MEMORY) == UNKNOWN_MEMORY for node in self.nodes):
            names.discard(MEMORY)
        return {
            name: self.means(self.used(name), 1)[0] / offered
            for name in sorted(names)
            if (offered := self.means(self.offered(name), 1)[0])
        }

    def means(self, spans: Iterable[Span], parts: int) -> list[float]:
        """Return the mean sum of some spans in each of so many equal parts of the run."""
        # A run that takes no time shows how things stand at its end.
        width = self.end_ms or 1
        steps, partial = [0] * (parts + 1), [0] * (parts + 1)
        for start_ms, end_ms, amount in spans:
            for time_ms, change in ((start_ms, amount), (end_ms, -amount)):
                if change and time_ms is not None:
                    part, into = divmod(time_ms * parts, width)
                    steps[part] += change
                    partial[part] += change * into
        levels = zip(accumulate(steps[:parts]), partial, strict=False)
        return [(level * width - before) / width for level, before in levels]

    def _first_runs(self) -> Iterator[WorkRun]:
        """Yield the first run of each task, and one for each group."""
        return (run for run in self.runs if not (run.bundle or run.is_rerun))


class LogFollower:
    """Keeps the bill and the nodes' stays of a state. `start_ms` is the date that counts as 0."""

    def __init__(self, state: State, start_ms: int) -> None:
        self.state, self._start_ms = state, start_ms
        self._meter = Meter(state, start_ms)
        self._nodes = {id: self._stay(node, 0) for id, node in state.nodes.live.items()}

    def note(self, batch: Batch) -> None:
        """Take in the batch that was last applied to the state."""
        self._meter.note(batch)
        time_ms = max(batch.time_ms - self._start_ms, 0)
        for event in batch.events:
            kind = event.WhichOneof("kind")
            if kind == "node_joined":
                node = self.state.nodes[event.node_joined.id]
                self._nodes[node.id] = self._stay(node, time_ms)
            elif kind == "node_died":
                stay = self._nodes[event.node_died.id]
                stay.left_ms = time_ms
                stay.emptied = event.node_died.cause.code == Cause.CONSOLIDATED

    def outcome(self, end_ms: int) -> Outcome:
        """Return the nodes and the bill up to a time, for the caller to add the work to."""
        bill = self._meter.bill(self._start_ms + end_ms)
        return Outcome(end_ms, list(self._nodes.values()), bill)

    def _stay(self, node: Node, time_ms: int) -> NodeStay:
        node_type = self.state.spec.head_type if node.info.head else node.info.node_type
        return NodeStay(node.id, node_type, node.empty.amounts, time_ms)


def _summary(waits_ms: list[int]) -> WaitSummary:
    if not (count := len(waits_ms)):
        return WaitSummary()
    waits_ms.sort()
    return WaitSummary(
        count, sum(waits_ms) / count, waits_ms[-(-count * 95 // 100) - 1], waits_ms[-1]
    )
