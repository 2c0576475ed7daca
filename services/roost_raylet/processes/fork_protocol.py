"""The records that pass between a raylet and its fork server.

The raylet knows each child by a number of its own choosing, so it can signal one before it has
heard of the pid.
"""

import re
import struct

from msgspec import Struct

from roost import protocol as p

# To the server: a child's number, and FORK, FORK_TEMPLATE or a signal for its process group.
REQUEST = struct.Struct("<QB")
FORK = 0
# FORK comes with the child's end of its link, its stdout and stderr, and the pipe of tickets.
CHILD_DESCRIPTORS = 4
# This comes with the template's end of its own socket, and a file that has its `TemplateSpec`.
FORK_TEMPLATE = 255

# To the raylet: a child's number, and FORKED with its pid or EXITED with its exit code.
REPLY = struct.Struct("<QBi")
FORKED = 0
EXITED = 1

# The variables that the loader, the C library or the interpreter reads once, as a process starts.
# A worker that is given one must exec, which loses all that its fork server had loaded.
READ_AT_START = re.compile(
    r"(DY)?LD_|MALLOC_|GLIBC_TUNABLES$|LANG$|LC_|PROTOCOL_BUFFERS_|PYTHON(?!(PATH|UNBUFFERED)$)"
)


class TemplateSpec(Struct, frozen=True):
    """What a template does once, and so what all the workers that it forks have in common."""

    job_id: str
    launch: p.StartWorker
    variables: dict[str, str]
    # The library of Ray's that it imports, such as "ray.tune".
    library: str
    # The version of the driver's wheel.
    ray_version: str
