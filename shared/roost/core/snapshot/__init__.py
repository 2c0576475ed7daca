"""A snapshot stands for the log up to one batch: `restore(capture(state))` equals the state."""

from roost.core.snapshot.capture import SNAPSHOT_FORMAT, Capture, capture
from roost.core.snapshot.restore import restore

__all__ = ["SNAPSHOT_FORMAT", "Capture", "capture", "restore"]
