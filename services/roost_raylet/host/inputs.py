"""Builds the message that sends a task to its worker, with the inputs that this node has.

Each input that goes along saves the worker a round trip. `worker_lease` calls this for every task
or actor call that has references.
"""

from roost import protocol as p
from roost_raylet.clients.client import HomeParts
from roost_raylet.links.send_queue import Deferred, Outgoing
from roost_raylet.objects.spill import Spilled, size_of
from roost_raylet.ports import COUNTED_FROM_BYTES

# A worker keeps a copy of the inputs of each call in its queue, and an actor's queue has no limit.
# So the nth call in a queue takes along at most 1/n of this, and fetches the rest when it runs.
_MAX_QUEUED_BYTES = 16 * 2**20


def run_message(home: HomeParts, task: p.Task, ticket: int, queued: int) -> Outgoing:
    """Return the Run message for a task, which is the last of `queued` tasks on its worker.

    The caller must keep the task's references until it finishes.
    """
    values: dict[p.ObjectId, p.Value] = {}
    spilled: dict[p.ObjectId, Spilled] = {}
    left_bytes = _MAX_QUEUED_BYTES // queued
    for input_id in task.inputs:
        if (value := home.objects.value_of(input_id)) is None:
            # Ask the owner for the value, so that it arrives while the tasks ahead run.
            home.objects.when_ready(input_id, lambda *_: None)
        elif (size_bytes := size_of(value)) < COUNTED_FROM_BYTES or size_bytes <= left_bytes:
            left_bytes -= size_bytes
            if type(value) is Spilled:
                spilled[input_id] = value
            elif value := home.blobs.local_value(value):
                values[input_id] = value
    if not spilled:
        return p.Run(task, values, ticket)
    return Deferred(
        lambda: p.Run(task, values | {key: each.read() for key, each in spilled.items()}, ticket)
    )
