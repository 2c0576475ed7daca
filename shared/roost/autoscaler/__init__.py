"""What a program can ask of the autoscaler."""

from roost.autoscaler import sdk

__all__ = ["sdk"]
