"""Prints to a job's driver the errors that nobody read, and the home's other warnings.

Without this, a call whose result is dropped would fail in silence. `tasks` calls it.
"""

import functools

from msgspec import msgpack

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.protocol import Failure, ObjectId, Value
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import Network

PRINTED_IF_UNREAD = frozenset(
    {
        Failure.RAISED,
        Failure.WORKER_CRASHED,
        Failure.NODE_DIED,
        Failure.ENVIRONMENT_FAILED,
        Failure.OUT_OF_MEMORY,
    }
)


def print_if_never_read(
    peers: Network, objects: ObjectTable, job: p.JobInfo, result_id: ObjectId, error: Value
) -> None:
    """Have the driver print an error if its object is freed with nobody reading it."""
    print_error = functools.partial(_print_error, peers, job)
    objects.if_never_read(result_id, error, lambda kept: objects.values.load(kept, print_error))


def print_to_driver(peers: Network, job: p.JobInfo, text: str) -> None:
    if job.home and job.options.log_to_driver:
        peers.send(job.home, p.Output(job.id, "roost", escaped(text, keep="\n\t"), True))


def _print_error(peers: Network, job: p.JobInfo, error: Value) -> None:
    if error.failure is Failure.RAISED:
        text = msgpack.decode(error.data, type=p.Raised).traceback
    else:
        text = error.data.decode()
    print_to_driver(peers, job, f"Unhandled error: {text}")
