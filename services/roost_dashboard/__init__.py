"""Internal: the dashboard, a read-only page and metrics over the public API."""
