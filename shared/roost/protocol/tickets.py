"""How a host takes queued tasks back from a worker, even one that is stuck in C code.

The host writes a ticket to a pipe for each task that it sends. The worker must read a task's
ticket before it begins, and the host takes tasks back by reading their tickets itself. The
kernel gives each ticket to exactly one of them.
"""

import os
import struct

# Far fewer than a pipe holds, so that a write never blocks.
MAX_TICKETS = 256

_TICKET = struct.Struct("<Q")


def issue(pipe: int, ticket: int) -> None:
    """Write a task's ticket to the pipe. Only the host does this."""
    os.write(pipe, _TICKET.pack(ticket))


def take(pipe: int, most: int) -> list[int]:
    """Read up to `most` tickets from the pipe, oldest first, without blocking."""
    try:
        data = os.read(pipe, most * _TICKET.size)
    except BlockingIOError:
        return []
    return [ticket for (ticket,) in _TICKET.iter_unpack(data)]
