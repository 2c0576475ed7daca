"""Follows objects that have no value yet to the work that has to run before they get one.

An owner runs this for the `worker_waits` of any host. It only reads this node's objects and tasks,
and hands back the objects that other nodes own.
"""

from collections.abc import Callable

from roost import protocol as p
from roost.protocol import ObjectId
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.creations import GroupWait, OwnedActor
from roost_raylet.home.generators import Stream
from roost_raylet.home.task_state import PendingTask
from roost_raylet.objects.table import ObjectTable

# The limit for one question. A trace that is cut short leaves work out, and never names the wrong
# work.
_MAX_STEPS = 20_000


# Gives the id of the lease under which the process that made an object runs, if it runs under one.
LeaseOfCreator = Callable[[ObjectId], int | None]


def trace_each(
    objects: ObjectTable, lists: list[list[ObjectId]], lease_of: LeaseOfCreator
) -> tuple[p.Trace, ...]:
    """Return one trace for each list of objects. The lists share the limit on steps."""
    extra_steps = _MAX_STEPS // max(len(lists), 1)
    return tuple(_trace(objects, ids, len(ids) + extra_steps, lease_of) for ids in lists)


def _trace(
    objects: ObjectTable, ids: list[ObjectId], steps: int, lease_of: LeaseOfCreator
) -> p.Trace:
    """Follow some objects through their producers' inputs, visiting at most `steps` in all."""
    trace = p.Trace()
    stack, seen = list(ids), set(ids)
    # Depth first, so as to reach the start of at least one chain, and then the rest of `ids`.
    while stack:
        object_id = stack.pop()
        if not objects.owns(object_id):
            trace.elsewhere.add(object_id)
            continue
        if isinstance(objects.producer_of(object_id), Stream):
            # A paused generator waits for its reader, which is the process that called it.
            if reader := lease_of(object_id):
                trace.leases.add(reader)
            continue
        steps_left = max(steps - len(seen), 0)
        for needed in _add_producer(objects, object_id, trace)[:steps_left]:
            if needed not in seen:
                seen.add(needed)
                stack.append(needed)
    return trace


def _add_producer(objects: ObjectTable, object_id: ObjectId, trace: p.Trace) -> list[ObjectId]:
    """Add the demand or lease that produces an object, and return the objects that it lacks."""
    producer = objects.producer_of(object_id)
    if isinstance(producer, GroupWait):
        trace.demands.add(producer.group_id)
    elif isinstance(producer, OwnedActor) and not producer.ended:
        return _missing_inputs(objects, producer.request.inputs)
    elif isinstance(producer, PendingTask) and not producer.ended:
        queue = producer.queue
        if isinstance(queue, ActorRoute):
            trace.demands.add(queue.id)
            if not producer.push:
                return [
                    queue.actor,
                    *_missing_inputs(objects, queue.ahead_of(producer).task.inputs),
                ]
        elif producer.push:
            _, lease_id = producer.push
            trace.leases.add(lease_id)
        elif queue:
            trace.demands.add(queue.id)
        else:
            return _missing_inputs(objects, producer.task.inputs)
    return []


def _missing_inputs(objects: ObjectTable, inputs: tuple[ObjectId, ...]) -> list[ObjectId]:
    return [input_id for input_id in inputs[: _MAX_STEPS // 10] if not objects.has_value(input_id)]
