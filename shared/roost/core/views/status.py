"""Turns the state's records into the messages of the public API: the status, and its parts."""

from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import TypeVar

from roost.core.consolidation.estimate import could_save
from roost.core.explain.cause_words import cause_words
from roost.core.feasibility.reasons import wait_reasons
from roost.core.model.quantities import to_number, to_numbers
from roost.core.model.spec import MICROS, NodeType
from roost.core.model.states import ActorState, JobState, NodeState
from roost.core.state.cluster import State, Table
from roost.core.state.demands import Actor, Demand, Group, Job
from roost.core.state.failures import failure_code, is_failure
from roost.core.state.nodes import Instance, Node
from roost.core.state.submitted_jobs import is_listed, merge_drivers
from roost.core.state.usage import WHOLE
from roost.core.views.failures import drivers_exceptions, error_line, job_cause
from roost.core.views.holdings import add_holders
from roost.core.views.measured_use import IDLE_GPUS_AFTER_S, idle_gpus
from roost.core.views.waiting_list import reported_waits, waiting_list
from roost.internal.causes_pb2 import Cause
from roost.v1 import status_pb2 as v1
from roost.v1.control_plane_pb2 import GetStatusResponse

ENDED_RECORDS_SHOWN = 50
FAILURES_SHOWN = 100
_FAILURES_COUNTED_MS = 24 * 3_600_000

T = TypeVar("T")


def status(state: State, now_ms: int) -> GetStatusResponse:
    """Return the whole cluster: all live records, the last that ended, and all that waits."""
    spec, reasons = state.spec, wait_reasons(state, now_ms)
    shown = GetStatusResponse(
        cluster_name=spec.name,
        provider=spec.provider,
        sequence=state.sequence,
        time_ms=now_ms + state.clock_offset_ms,
        nodes=[node(each, now_ms, _obstacle(state, each)) for each in _recent(state.nodes)],
        node_types=[node_type(state, each) for each in spec.node_types],
        instances=[_instance(each, now_ms) for each in _recent(state.instances)],
        jobs=[job(each, now_ms) for each in _recent(state.jobs) if not state.actors.get(each.id)],
        groups=[group(each) for each in _recent(state.groups)],
        waiting=waiting_list(
            state, unserved(state, reasons), reported_waits(state), reasons, now_ms
        ),
        queues=queues(state),
        consolidation=_consolidation(state, now_ms),
        max_workers=spec.max_workers,
        price_per_hour=price_per_hour(state),
        idle_gpus_after_s=IDLE_GPUS_AFTER_S,
    )
    if full := state.leader_local.store_full:
        shown.store_full = f"{full.detail}, so no work is placed: {full.fix}"
    for each in _recent(state.actors):
        show_actor(each, its_actor := shown.actors.add())
        its_actor.pid = pid_of(state, each)
    # Dead nodes come last in the list and have no holders, so `zip` stops before them.
    for live, its_view in zip(state.nodes.live.values(), shown.nodes, strict=False):
        add_holders(state, live, its_view, now_ms)
    merge_drivers(state, shown)
    _add_failures(state, shown, now_ms)
    shown.idle_gpus.extend(idle_gpus(shown.nodes))
    away = {id for each in state.leader_local.nodes.values() for id in each.drivers_away}
    for its_job in shown.jobs:
        its_job.driver_away = its_job.id in away and its_job.id in state.jobs.live
        its_job.pid = pid_of(state, state.jobs[its_job.id])
    return shown


def _add_failures(state: State, shown: GetStatusResponse, now_ms: int) -> None:
    """Count the recent failures, and say of each ended job and actor when and how it ended."""
    jobs = [job for id in state.jobs.failed if is_listed(state, job := state.jobs.past[id])]
    actors = [state.actors.past[id] for id in state.actors.failed]
    since_ms = now_ms - _FAILURES_COUNTED_MS
    shown.failed_jobs = sum(job.ended_ms is not None and job.ended_ms > since_ms for job in jobs)
    shown.failed_actors = sum(a.ended_ms is not None and a.ended_ms > since_ms for a in actors)
    raised = drivers_exceptions(state) if jobs else {}
    for its_job in shown.jobs:
        if ended := state.jobs.past.get(its_job.id):
            _date_ending(state, ended, its_job)
            if its_job.failed:
                _show_failure(job_cause(ended, raised), its_job)
    for its_actor in reversed(shown.actors):
        if (dead := state.actors.past.get(its_actor.id)) is None:
            break
        _date_ending(state, dead, its_actor)


def _date_ending(state: State, ended: Job | Actor, shown: v1.Job | v1.Actor) -> None:
    if ended.ended_ms is not None:
        shown.ended_ms = ended.ended_ms + state.clock_offset_ms


def _show_failure(cause: Cause | None, shown: v1.Job | v1.Actor) -> None:
    shown.failed, shown.cause, shown.error = True, failure_code(cause), error_line(cause)


def queues(state: State) -> list[v1.Queue]:
    """Return each queue that takes jobs or still has work, by name."""
    waiting, usage = Counter[str](), state.usage
    for key, by_ask in state.waiting.by_job.items():
        waiting[key.queue] += sum(each.unmet for demands in by_ask.values() for each in demands)
    of_jobs = (job.queue for job in state.jobs.live.values())
    names = {*state.spec.queue_specs, *usage.by_queue, *waiting, *of_jobs}
    return [
        v1.Queue(
            name=spec.name,
            guaranteed=to_numbers(spec.guaranteed.items()),
            limit=to_numbers(spec.limit.items()),
            weight=to_number(spec.weight),
            used=to_numbers(usage.by_queue.get(spec.name, {}).items()),
            share=min(usage.dominant_share(usage.by_queue.get(spec.name, {})) / WHOLE, 1),
            waiting=min(waiting[spec.name], 2**32 - 1),
            removed=spec.name not in state.spec.queue_specs,
        )
        for spec in map(state.spec.queue, sorted(names))
    ]


def _consolidation(state: State, now_ms: int) -> v1.Consolidation:
    estimate, live = could_save(state, now_ms), state.nodes.live
    return v1.Consolidation(
        enabled=state.spec.consolidation.enabled,
        moving_node_ids=[id for move in state.moves.values() for id in move.node_ids if id in live],
        could_save_per_hour=estimate.micros_per_hour / MICROS,
        could_save_nodes=estimate.nodes,
    )


def price_per_hour(state: State) -> float:
    """Return the price of the head and of all instances. One with no price counts as free."""
    spec = state.spec
    paid_for = [spec.types[spec.head_type], *(i.node_type for i in state.instances.live.values())]
    return sum(node_type.price_micros or 0 for node_type in paid_for) / MICROS


def everything(state: State) -> list[Demand]:
    """Return every live demand, leaving out the jobs of detached actors."""
    jobs = (job for job in state.jobs.live.values() if job.id not in state.actors.live)
    tables = (state.backlogs, state.actors.live, state.groups.live, state.floors)
    return [*jobs, *(demand for table in tables for demand in table.values())]


def unserved(state: State, explained: Collection[str]) -> list[Demand]:
    """Return the demands with these ids and the actors that do not run, which may all wait."""
    ids = [*explained, *state.unready_actors.difference(explained)]
    return [demand for id in ids if (demand := state.demand(id))]


def pid_of(state: State, demand: Actor | Job) -> int:
    """Return the process of an actor's or job's newest lease, or 0."""
    return state.leader_local.of(state.leases[max(demand.leases)]).pid if demand.leases else 0


def _obstacle(state: State, node: Node) -> str:
    """Return what a live node's raylet says keeps it from leaving."""
    heartbeat = state.leader_local.nodes.get(node.id)
    return heartbeat.obstacle if heartbeat and node.state is not NodeState.DEAD else ""


def node(node: Node, now_ms: int, obstacle: str = "") -> v1.Node:
    """Return a node as the public API shows it. A dead one has nothing available."""
    info, alive = node.info, node.state is not NodeState.DEAD
    idle_since_ms = node.idle_since_ms if alive else None
    return v1.Node(
        id=info.id,
        type=info.node_type,
        state=node.state,
        head=info.head,
        pid=info.pid,
        address=info.address,
        hostname=info.hostname,
        instance_id=info.instance_id,
        total=to_numbers(node.empty.amounts.items()),
        available=to_numbers(
            (name, max(u, 0) if alive else 0) for name, u in node.resources.amounts.items()
        ),
        labels=info.labels,
        object_store_memory=info.object_store_bytes,
        devices=[
            v1.Device(
                resource=name,
                index=index,
                total=to_number(units),
                available=to_number(node.resources.devices[name][index] if alive else 0),
            )
            for name, row in node.empty.devices.items()
            for index, units in row.items()
        ],
        obstacle=obstacle,
        idle_s=None if idle_since_ms is None else _seconds(now_ms - idle_since_ms),
        detail=cause_words(node.cause),
    )


def job(job: Job, now_ms: int) -> v1.Job:
    shown = v1.Job(
        id=job.id,
        name=job.name,
        state=job.state,
        command=job.spec.command,
        node_id=job.node_id,
        exit_code=job.exit_code,
        detail=cause_words(job.cause),
        age_s=_seconds(now_ms - job.created_ms),
        retries=job.spec.retries,
        tries=job.tries,
        preemptible=job.spec.preemptible,
        preemptions=job.preemptions,
        metadata=job.spec.metadata,
        queue=job.queue,
    )
    if job.state is JobState.FAILED:
        _show_failure(job.cause, shown)
    return shown


def show_actor(actor: Actor, shown: v1.Actor) -> None:
    """Fill in an actor's view in place, which takes half the time of making and copying one."""
    shown.id, shown.class_name, shown.name = actor.id, actor.spec.class_name, actor.spec.name
    shown.state, shown.job_id, shown.node_id = actor.state, actor.job_id, actor.node_id
    shown.restarts, shown.max_restarts = actor.restarts, actor.spec.max_restarts
    if actor.preemptible:
        shown.preemptible, shown.preemptions = True, actor.preemptions
    shown.detail, shown.namespace = cause_words(actor.cause), actor.spec.namespace
    if actor.state is ActorState.DEAD and is_failure(actor.cause):
        _show_failure(actor.cause, shown)


def group(group: Group) -> v1.Group:
    return show_group(group, v1.Group())


def show_group(group: Group, shown: v1.Group) -> v1.Group:
    """Fill `shown` with the group as the public API shows it, and return it."""
    shown.id, shown.name, shown.job_id = group.id, group.name, group.job_id
    shown.state, shown.strategy, shown.namespace = group.state, group.strategy, group.spec.namespace
    shown.preemptible = group.preemptible
    if group.placed_ms is not None:
        shown.placed_after_s = _seconds(group.placed_ms - group.created_ms)
    for index, shape in enumerate(group.bundles):
        bundle = shown.bundles.add()
        for name, units in shape.amounts:
            bundle.resources[name] = to_number(units)
        if shape.selector:
            bundle.label_selector.update(shape.selector_text())
        if placed := group.placed.get(index):
            bundle.node_id = placed.node_id
    return shown


def node_type(state: State, node_type: NodeType) -> v1.NodeType:
    bounds, back_off = state.spec.bounds[node_type.name], state.back_offs.get(node_type.name)
    return v1.NodeType(
        name=node_type.name,
        resources=to_numbers(node_type.resources.items()),
        labels=node_type.labels,
        min_workers=bounds.minimum,
        max_workers=bounds.maximum,
        hosts=node_type.hosts,
        suspended=node_type.suspended,
        price=None if node_type.price_micros is None else node_type.price_micros / MICROS,
        launch_error=cause_words(back_off.cause) if back_off else "",
    )


def _instance(instance: Instance, now_ms: int) -> v1.Instance:
    until_ms = now_ms if instance.ended_ms is None else instance.ended_ms
    return v1.Instance(
        id=instance.id,
        type=instance.node_type.name,
        state=instance.state,
        node_id=instance.node_id,
        age_s=_seconds(until_ms - instance.launched_ms),
        detail="; ".join(
            filter(None, [cause_words(instance.cause), cause_words(instance.stop_failure)])
        ),
    )


def _recent(table: Table[T]) -> list[T]:
    """Return the live records, and then the last that ended or failed, the newest first."""
    ids = dict.fromkeys(islice(reversed(table.past), ENDED_RECORDS_SHOWN))
    if table.failed:
        failed = filter(table.failed.__contains__, reversed(table.past))
        ids |= dict.fromkeys(islice(failed, FAILURES_SHOWN))
    return [*table.live.values(), *(table.past[id] for id in ids)]


def _seconds(ms: int) -> float:
    return max(ms, 0) / 1000
