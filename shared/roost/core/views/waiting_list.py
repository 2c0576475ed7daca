"""Builds the list of what waits, as the status and `why` show it.

It joins the reasons of the GCS's demands with the waiting tasks and calls that only raylets know.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from roost.core.explain.cause_words import cause_words
from roost.core.explain.explainer import Explainer
from roost.core.explain.task_waits import reason_of_wait
from roost.core.feasibility.call_cycles import call_cycles
from roost.core.feasibility.evidence import ReasonsById
from roost.core.feasibility.reasons import unqueued_reasons
from roost.core.feasibility.task_waits import reason_of_task
from roost.core.model.reasons import Outlook
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Demand, Job
from roost.core.state.order import Rank, ServicePosition, rank
from roost.internal.events_pb2 import LoggedReason
from roost.internal.reports_pb2 import TaskWait
from roost.v1.status_pb2 import Waiting

OTHER_FUNCTIONS = "(of other functions)"
_WORST_FIRST: dict[str, int] = {outlook: position for position, outlook in enumerate(Outlook)}


class ReportedWait(NamedTuple):
    """A wait that a raylet has reported, and when it began."""

    wait: TaskWait
    since_ms: int


def reported_waits(state: State) -> list[ReportedWait]:
    """Return the tasks and calls that wait, and that only their homes know of."""
    return [
        ReportedWait(wait, heartbeat.task_waits_ms - wait.waited_ms)
        for heartbeat in state.leader_local.nodes.values()
        for wait in heartbeat.task_waits
        if wait.job_id in state.jobs.live
    ]


def waiting_list(
    state: State,
    demands: Iterable[Demand],
    waits: Sequence[ReportedWait],
    reasons: ReasonsById,
    now_ms: int,
) -> list[Waiting]:
    """Return the entries by worst outlook, then in order. A demand's entries stay together."""
    found: list[tuple[int, Rank | ServicePosition, list[Waiting]]] = []
    explainer, shares = Explainer(state, now_ms), state.shares
    # Equal demands share their reasons, so each list is put into words once.
    worded: dict[int, list[LoggedReason]] = {}
    # A constructor's home can say which argument it lacks, and why.
    reported_by_home = {wait.id for wait, _ in waits if wait.constructor}
    for demand in demands:
        if of_demand := reasons.get(demand.id):
            if id(of_demand) not in worded:
                worded[id(of_demand)] = [explainer.explain(reason) for reason in of_demand]
            words = worded[id(of_demand)]
        elif demand.id in reported_by_home and isinstance(demand, Actor) and demand.awaits_inputs:
            continue
        else:
            words = [explainer.explain(reason) for reason in unqueued_reasons(state, demand)]
        if entries := entries_of(demand, words, now_ms):
            worst = min(_WORST_FIRST[reason.outlook] for reason in words)
            # Shares say nothing of work that can never run, and would only shuffle it.
            is_never = worst == _WORST_FIRST[Outlook.NEVER]
            found.append((worst, rank(demand) if is_never else shares.position(demand), entries))
    found.sort(key=itemgetter(0, 1))
    listed = [(worst, entry) for worst, _, entries in found for entry in entries]
    if waits:
        reported = _reported_entries(state, waits, reasons, explainer, now_ms)
        listed += [(_WORST_FIRST.get(entry.outlook, 0), entry) for entry in reported]
        listed.sort(key=itemgetter(0))
    return [entry for _, entry in listed]


def entries_of(demand: Demand, reasons: Sequence[LoggedReason], now_ms: int) -> list[Waiting]:
    """Return one entry for each reason, or for a backlog one for each reason and function."""
    entries = []
    functions = _queued_functions(demand, reasons)
    for reason in reasons:
        counts = {reason.task_name or demand.name: reason.count}
        if functions and not reason.outside_queue:
            counts = _take(functions, reason.count)
        for name, count in counts.items():
            entry = _entry(reason, reason.since_ms or demand.waiting_since_ms, now_ms)
            entry.id, entry.kind = demand.id, Backlog.kind if reason.task_name else demand.kind
            entry.name, entry.count, entry.job_id = name, count, demand.job_id
            if (
                isinstance(demand, Job)
                and demand.lost_tries
                and demand.unmet
                and not demand.gave_way
            ):
                entry.detail = f"{_next_try(demand)} {entry.detail}"
            entries.append(entry)
    return entries


def _next_try(job: Job) -> str:
    """Return the sentence that says which try a job waits for, and why."""
    which = f"try {job.lost_tries - job.preemptions + 1:,} of {job.spec.retries + 1:,}"
    return f"It waits for {which}, as {cause_words(job.cause)}."


def _queued_functions(demand: Demand, reasons: Sequence[LoggedReason]) -> deque[tuple[str, int]]:
    """Return the functions of just as many tasks as wait for a lease.

    The home and the GCS can differ on the front of the queue, which is being handed out.
    """
    if not (isinstance(demand, Backlog) and demand.functions):
        return deque()
    functions = deque((name or OTHER_FUNCTIONS, count) for name, count in demand.functions)
    waiting = sum(reason.count for reason in reasons if not reason.outside_queue)
    surplus = sum(count for _, count in functions) - waiting
    if surplus < 0:
        functions.appendleft((functions[0][0], -surplus))
    _take(functions, surplus)
    return functions


def _take(functions: deque[tuple[str, int]], count: int) -> Counter[str]:
    """Remove `count` tasks from the front of `functions`, and return them by name."""
    taken = Counter[str]()
    while count > 0:
        name, has = functions.popleft()
        if has > count:
            functions.appendleft((name, has - count))
        taken[name] += min(has, count)
        count -= has
    return taken


def _reported_entries(
    state: State,
    waits: Sequence[ReportedWait],
    reasons: ReasonsById,
    explainer: Explainer,
    now_ms: int,
) -> Iterator[Waiting]:
    cycles = call_cycles(state)
    for wait, since_ms in sorted(waits, key=lambda each: each.since_ms):
        actor = state.actors.live.get(wait.id)
        if wait.constructor and not (actor and (actor.awaits_inputs or wait.lost)):
            continue
        found = reason_of_task(state, wait, reasons, cycles)
        if reason := reason_of_wait(wait, explainer.explain(found) if found else None):
            entry = _entry(reason, since_ms, now_ms)
            entry.id, entry.kind = wait.id, Actor.kind if wait.constructor else Backlog.kind
            entry.name, entry.count, entry.job_id = wait.name, wait.count, wait.job_id
            yield entry


def _entry(reason: LoggedReason, since_ms: int, now_ms: int) -> Waiting:
    return Waiting(
        reason=reason.code,
        outlook=reason.outlook,
        detail=reason.detail,
        fix=reason.fix,
        waiting_s=max(now_ms - since_ms, 0) / 1000,
    )
