"""Defines the errors of writing to the log as a replaced leader, and of reading what is gone."""

from roost.system.errors import ClusterError


class Fenced(Exception):
    """A write was refused: there is a newer leader, or the log is not where this one left it."""


class Trimmed(ClusterError):
    """The part of the log that was asked for is gone. A follower restarts from a snapshot."""


class Superseded(Trimmed):
    """Redis lost the batch that a follower had reached, and a leader has gone on without it."""

    def __init__(self, sequence: int) -> None:
        super().__init__(f"Redis lost batch {sequence}, and the cluster has gone on without it")
