"""Defines the errors of writing to the log as a replaced leader, and of reading a trimmed part."""

from roost.system.errors import ClusterError


class Fenced(Exception):
    """A write was refused: there is a newer leader, or the log is not where this one left it."""


class Trimmed(ClusterError):
    """The part of the log that was asked for is gone. A follower restarts from a snapshot."""
