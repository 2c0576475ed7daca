"""The records that pass between a raylet and its fork server. Children are known by number."""

import struct

# A child's number; and FORK, or the signal to send to its process group.
REQUEST = struct.Struct("<QB")
FORK = 0
# With FORK: the child's end of its link, its stdout and stderr, and the pipe of tickets.
CHILD_DESCRIPTORS = 4

# A child's number; and FORKED with its pid, or EXITED with its exit code.
REPLY = struct.Struct("<QBi")
FORKED = 0
EXITED = 1
