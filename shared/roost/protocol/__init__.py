"""Internal: what drivers, workers and raylets say to each other.

Users' code and values are opaque bytes here, so a raylet never unpickles.
"""

# ruff: noqa: F403
from roost.protocol.environments import *
from roost.protocol.messages import *
from roost.protocol.objects import *
from roost.protocol.preparing import *
from roost.protocol.questions import *
from roost.protocol.records import *
from roost.protocol.streams import *
