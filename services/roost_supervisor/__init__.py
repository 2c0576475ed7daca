"""Internal: the supervisor, which starts, restarts and stops a local cluster's services."""
