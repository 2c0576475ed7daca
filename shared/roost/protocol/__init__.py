"""Internal: the messages that drivers, workers and raylets send each other.

`records` has the parts that messages are made of, and `wire` turns messages into bytes. The
messages are in `messages` (tasks and actors), `objects`, `losses`, `streams`, `preparing`, `kv`,
`stacks` and `questions`, and this package exports them all. `blob_files`, `tickets` and
`job_variables` cover what passes between a raylet and its processes outside messages. `resumable`
keeps a stream whole when its connection breaks, and `output_pieces` cuts output that is too long.

Users' code and values are opaque bytes here, so a raylet never unpickles.
"""

# ruff: noqa: F403
from roost.protocol.environments import *
from roost.protocol.kv import *
from roost.protocol.losses import *
from roost.protocol.messages import *
from roost.protocol.objects import *
from roost.protocol.preparing import *
from roost.protocol.questions import *
from roost.protocol.records import *
from roost.protocol.stacks import *
from roost.protocol.streams import *
