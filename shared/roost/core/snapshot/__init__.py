"""Turns the cluster's state into a snapshot and back, so that the log before it can be trimmed.

`capture` writes the records of `snapshot.proto`, and `restore` reads them.
`restore(capture(state))` equals the state.
"""

from roost.core.snapshot.capture import SNAPSHOT_FORMAT, Capture, capture
from roost.core.snapshot.restore import restore

__all__ = ["SNAPSHOT_FORMAT", "Capture", "capture", "restore"]
