"""What drivers, workers and raylets say to each other. docs/data-plane.md shows the exchanges.

Users' code and values are opaque bytes here, so a raylet never unpickles.
"""

# ruff: noqa: F403
from roost.sdk.protocol.environments import *
from roost.sdk.protocol.messages import *
from roost.sdk.protocol.objects import *
from roost.sdk.protocol.preparing import *
from roost.sdk.protocol.questions import *
from roost.sdk.protocol.records import *
from roost.sdk.protocol.streams import *
