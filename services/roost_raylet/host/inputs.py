"""As host: which of a task's inputs go to its worker with the task, saving a round trip each."""

from roost import protocol as p
from roost_raylet.clients.client import HomeParts
from roost_raylet.links.send_queue import Deferred, Outgoing
from roost_raylet.objects.spill import Spilled, size_of
from roost_raylet.objects.store import COUNTED_FROM_BYTES

# A worker holds a copy of these for each call in its queue, and an actor's queue has no limit.
# Past this much, a call gets its inputs when it runs.
_MAX_QUEUED_BYTES = 16 * 2**20


def run_message(home: HomeParts, task: p.Task, ticket: int, queued: int) -> Outgoing:
    """The message that runs a task, the last of `queued`. The caller holds its references."""
    values: dict[p.ObjectId, p.Value] = {}
    spilled: dict[p.ObjectId, Spilled] = {}
    left_bytes = _MAX_QUEUED_BYTES // queued
    for input_id in task.inputs:
        if (value := home.objects.value_of(input_id)) is None:
            # Asked for now, while the tasks ahead of this one run.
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
