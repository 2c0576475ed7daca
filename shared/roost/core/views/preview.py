"""Previews what a new cluster would do with a workload, for `roost plan`.

It folds a made-up state with just a head, and runs the live planner and reasons on that.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roost.core.explain.explainer import Explainer
from roost.core.feasibility.reasons import forecast_reasons
from roost.core.fit.resources import FreeResources, Share
from roost.core.fold.turn import Turn
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import node_labels
from roost.core.model.quantities import MEMORY
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.shapes import check_bundles
from roost.core.model.spec import ClusterSpec
from roost.core.model.workload import MAX_WORKLOAD_BUNDLES, WorkloadGroups, WorkloadTasks
from roost.core.plan.earmarks import EarmarkWriter
from roost.core.plan.forecast import Forecast
from roost.core.plan.planner import plan_cheapest
from roost.core.plan.problem import Origin, PlannedNodes, new_nodes
from roost.core.state.cluster import State
from roost.core.state.demands import Demand, Group
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.events_pb2 import Event

_HEAD = "head"
_JOB = "workload"


class PreviewHolder(NamedTuple):
    """Some tasks, or one bundle of one copy of a group. Tasks have no `copy` or `bundle`."""

    demand: str
    times: int
    copy: int | None = None
    bundle: int | None = None


class PreviewNodes(NamedTuple):
    """Equal nodes, and what each of them holds."""

    node_type: str
    head: bool
    nodes: int
    holds: list[PreviewHolder]
    empty: FreeResources
    free: FreeResources
    # What each demand takes of each device. Entries of equal shape may be under the first's name.
    shares: list[tuple[str, Share]]


class PreviewWait(NamedTuple):
    """The part of a workload entry that gets no node, and why."""

    demand: str
    times: int
    code: ReasonCode
    outlook: Outlook
    detail: str
    fix: str


class Preview(NamedTuple):
    """The cluster once it has launched all that it would for a workload."""

    # Every worker, minimums included.
    launch: dict[str, int]
    # Per hour, with the head. None unless every worker that is launched has a price.
    price_micros: int | None
    # The head comes first.
    nodes: list[PreviewNodes]
    waiting: list[PreviewWait]
    # The node types that state no memory, and are taken to have all that their work asks for.
    assumed_memory: list[str]


def preview(spec: ClusterSpec, workload: Sequence[WorkloadTasks | WorkloadGroups]) -> Preview:
    """Return the end state of one burst, in which earlier entries are older.

    Each entry needs a name of its own.
    """
    forecast, reasons = forecast_reasons(_state_with(spec, workload), 0, plan_cheapest)
    planned = forecast.now.plan.planned_nodes
    nodes = list(_nodes(forecast, planned))
    left = Counter({entry.name: entry.times for entry in workload})
    for each in nodes:
        for held in each.holds:
            # A copy of a group is counted once, by its first bundle.
            if held.bundle in (None, 0):
                left[held.demand] -= held.times * each.nodes
    explainer, waiting = Explainer(forecast.state, 0), []
    for index, entry in enumerate(workload):
        if left[entry.name]:
            # The copies that wait are the youngest, and what is coming is already in the plan.
            last_copy = entry.times - 1 if isinstance(entry, WorkloadGroups) else 0
            of_last = reasons[_id(index, last_copy)]
            last = next(reason for reason in of_last if reason.outlook is not Outlook.COMING)
            words = explainer.wording(last)
            waiting.append(
                PreviewWait(entry.name, left[entry.name], last.code, last.outlook, *words)
            )
    launched = new_nodes(planned)
    launch = {name: launched[name] for name in spec.types if launched[name]}
    assumed = {
        each.node_type
        for each in nodes
        if spec.types[each.node_type].detects_memory
        and each.free.amounts[MEMORY] < each.empty.amounts[MEMORY]
    }
    return Preview(launch, _price(spec, launch), nodes, waiting, sorted(assumed))


def _state_with(spec: ClusterSpec, workload: Sequence[WorkloadTasks | WorkloadGroups]) -> State:
    """Return the state of a cluster that has only its head, with the whole workload waiting."""
    bundles = sum(len(e.bundles) * e.times for e in workload if isinstance(e, WorkloadGroups))
    if bundles > MAX_WORKLOAD_BUNDLES:
        raise InvalidInput(f"the groups have {bundles:,} bundles; at most {MAX_WORKLOAD_BUNDLES:,}")
    turn, head = Turn(State(), 0), spec.types[spec.head_type]
    labels = node_labels(head.labels, head.name, resources=head.resources)
    info = types.NodeInfo(
        id=_HEAD, head=True, node_type=head.name, resources=head.expected_resources, labels=labels
    )
    turn.emit(Event(spec_applied=spec.to_proto()))
    turn.emit(Event(node_joined=info))
    turn.emit(Event(job_started=types.JobSpec(id=_JOB, home_id=_HEAD)))
    for index, entry in enumerate(workload):
        for event in _demand(index, entry):
            turn.emit(event)
    return turn.state


def _demand(index: int, entry: WorkloadTasks | WorkloadGroups) -> Iterator[Event]:
    """Yield the events that add one entry of the workload to the state."""
    if isinstance(entry, WorkloadTasks):
        task_class = types.TaskClass(job_id=_JOB, shape=entry.shape.to_proto())
        backlog = events.BacklogChanged(
            id=_id(index, 0),
            home_id=_HEAD,
            task_class=task_class,
            wanted=entry.times,
            name=entry.name,
        )
        yield Event(backlog_changed=backlog)
        return
    check_bundles(entry.bundles)
    bundles = [bundle.to_proto() for bundle in entry.bundles]
    for copy in range(entry.times):
        group = types.GroupSpec(
            id=_id(index, copy), name=entry.name, bundles=bundles, strategy=entry.strategy
        )
        yield Event(group_created=group)


def _id(index: int, copy: int) -> str:
    return f"{index}/{copy}"


def _nodes(forecast: Forecast, planned: Sequence[PlannedNodes]) -> Iterator[PreviewNodes]:
    """Yield the planned nodes, equal ones together, with the work that each would hold."""
    writer, queues = EarmarkWriter(forecast.queues), forecast.queues
    for equal in planned:
        shares = [
            (queues[assignment.request_index].demands[assignment.copy].name, share)
            for assignment in equal.assignments
            for share in assignment.shares
        ]
        for name, nodes, earmarks in writer.planned_launches(equal):
            holds = [
                held
                for earmark in earmarks
                if (demand := forecast.state.demand(earmark.demand_id))
                for held in _held(demand, earmark)
            ]
            head = equal.origin is Origin.RUNNING
            yield PreviewNodes(
                name, head, nodes, holds, forecast.total_resources(equal), equal.resources, shares
            )


def _held(demand: Demand, earmark: types.Earmark) -> list[PreviewHolder]:
    if not isinstance(demand, Group):
        return [PreviewHolder(demand.name, earmark.count)]
    copy = int(demand.id.partition("/")[2])
    return [PreviewHolder(demand.name, 1, copy, bundle) for bundle in earmark.bundles]


def _price(spec: ClusterSpec, launch: dict[str, int]) -> int | None:
    total = spec.types[spec.head_type].price_micros or 0
    for name, nodes in launch.items():
        if (price := spec.types[name].price_micros) is None:
            return None
        total += price * nodes
    return total
