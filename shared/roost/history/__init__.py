"""Internal: the past, from a cluster's log or from an export of it."""
