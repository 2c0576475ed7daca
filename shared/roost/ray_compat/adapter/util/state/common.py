"""The types of Ray's state API that the libraries name."""

__all__ = ["TaskState"]


class TaskState:
    """The record of a task. Roost makes none."""
