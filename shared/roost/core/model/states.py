"""The kinds of demand, and the states of demands, nodes, instances and leases.

The public API and the log carry these values as strings, which compare equal to the members. They
stand apart from the records in `core.state` so that a client can use them without loading protos.
"""

from enum import StrEnum


class DemandKind(StrEnum):
    """What needs resources. TASK is a backlog, and REQUEST is a `request_resources` floor."""

    TASK = "task"
    ACTOR = "actor"
    JOB = "job"
    GROUP = "group"
    REQUEST = "request"


class ActorState(StrEnum):
    """An actor's state. PENDING and RESTARTING have no lease, and STARTING runs its constructor."""

    PENDING = "PENDING"
    STARTING = "STARTING"
    ALIVE = "ALIVE"
    RESTARTING = "RESTARTING"
    DEAD = "DEAD"


class JobState(StrEnum):
    """A job's state. ENDED is for a driver that left, or for a detached actor's own job."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    ENDED = "ENDED"


class GroupState(StrEnum):
    """A placement group's state. It is RESCHEDULING when it has lost bundles that were placed."""

    PENDING = "PENDING"
    CREATED = "CREATED"
    RESCHEDULING = "RESCHEDULING"
    REMOVED = "REMOVED"


class NodeState(StrEnum):
    """A node's state. A DRAINING node takes no new work."""

    ALIVE = "ALIVE"
    DRAINING = "DRAINING"
    DEAD = "DEAD"


class InstanceState(StrEnum):
    """The state of a machine that was asked of the provider. It is RUNNING once its node joins."""

    LAUNCHING = "LAUNCHING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"
    ENDED = "ENDED"


class LeaseState(StrEnum):
    """A lease's state. It has its resources until it is ENDED. `notices.proto` says more."""

    GRANTED = "GRANTED"
    RECALLED = "RECALLED"
    REVOKED = "REVOKED"
    ENDED = "ENDED"
