"""`apply`: the only code that changes state. It takes no decision, so an old log keeps its meaning.

Importing the modules below fills in the table of handlers.
"""

from roost.core.fold import demands, leases, nodes  # noqa: F401
from roost.core.fold.table import apply, apply_batch, date_batch, open_batch, open_stored_batch

__all__ = ["apply", "apply_batch", "date_batch", "open_batch", "open_stored_batch"]
