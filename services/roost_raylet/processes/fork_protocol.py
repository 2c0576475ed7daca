"""The records that pass between a raylet and its fork server.

The raylet knows each child by a number of its own choosing, so it can signal one before it has
heard of the pid.
"""

import struct

# To the server: a child's number, and FORK or the signal to send to its process group.
REQUEST = struct.Struct("<QB")
FORK = 0
# FORK comes with the child's end of its link, its stdout and stderr, and the pipe of tickets.
CHILD_DESCRIPTORS = 4

# To the raylet: a child's number, and FORKED with its pid or EXITED with its exit code.
REPLY = struct.Struct("<QBi")
FORKED = 0
EXITED = 1
