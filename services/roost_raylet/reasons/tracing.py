"""As owner: follows objects that have no value yet to the work that has to run first."""

from collections.abc import Callable

from roost import protocol as p
from roost.protocol import ObjectId
from roost_raylet.home.actor_calls import ActorRoute
from roost_raylet.home.creations import GroupWait, OwnedActor
from roost_raylet.home.generators import Stream
from roost_raylet.home.tasks import PendingTask
from roost_raylet.objects.table import ObjectTable

# For one question. A trace that is cut short leaves work out, and never names the wrong work.
_MAX_STEPS = 20_000


# Gives the id of the lease under which the process that made an object runs, if it runs under one.
LeaseOfCreator = Callable[[ObjectId], int | None]


def trace_each(
    objects: ObjectTable, lists: list[list[ObjectId]], lease_of: LeaseOfCreator
) -> tuple[p.Trace, ...]:
    spare_steps = _MAX_STEPS // max(len(lists), 1)
    return tuple(_trace(objects, ids, len(ids) + spare_steps, lease_of) for ids in lists)


def _trace(
    objects: ObjectTable, ids: list[ObjectId], steps: int, lease_of: LeaseOfCreator
) -> p.Trace:
    trace, left, seen = p.Trace(), list(ids), set(ids)
    # Depth first, so as to reach the start of at least one chain, and then the rest of `ids`.
    while left:
        object_id = left.pop()
        if not objects.owns(object_id):
            trace.elsewhere.add(object_id)
            continue
        if isinstance(objects.producer_of(object_id), Stream):
            # A paused generator waits for its reader, which is the process that called it.
            if reader := lease_of(object_id):
                trace.leases.add(reader)
            continue
        for needed in _note(objects, object_id, trace)[: max(steps - len(seen), 0)]:
            if needed not in seen:
                seen.add(needed)
                left.append(needed)
    return trace


def _note(objects: ObjectTable, object_id: ObjectId, trace: p.Trace) -> list[ObjectId]:
    """Add what makes this object, and return the objects that it needs in turn."""
    producer = objects.producer_of(object_id)
    if isinstance(producer, GroupWait):
        trace.demands.add(producer.group_id)
    elif isinstance(producer, OwnedActor) and not producer.ended:
        return _missing(objects, producer.request.inputs)
    elif isinstance(producer, PendingTask) and not producer.ended:
        queue = producer.queue
        if isinstance(queue, ActorRoute):
            trace.demands.add(queue.id)
            if not producer.push:
                return [queue.actor, *_missing(objects, queue.ahead_of(producer).task.inputs)]
        elif producer.push:
            trace.leases.add(producer.push[1])
        elif queue:
            trace.demands.add(queue.id)
        else:
            return _missing(objects, producer.task.inputs)
    return []


def _missing(objects: ObjectTable, inputs: tuple[ObjectId, ...]) -> list[ObjectId]:
    return [key for key in inputs[: _MAX_STEPS // 10] if not objects.has_value(key)]
