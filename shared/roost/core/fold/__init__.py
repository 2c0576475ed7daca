"""The fold: apply the log's events to the state. No other code changes what the log records.

It takes no decision, so an old log keeps its meaning when policy changes. The GCS, the autoscaler
and history all run it. `table` dispatches each event to its handler in `nodes`, `demands` or
`leases`, which register themselves when they are imported here. `turn` lets a leader apply events
as it decides them.
"""

from roost.core.fold import demands, leases, nodes  # noqa: F401
from roost.core.fold.table import apply, apply_batch, date_batch, open_batch, open_stored_batch

__all__ = ["apply", "apply_batch", "date_batch", "open_batch", "open_stored_batch"]
