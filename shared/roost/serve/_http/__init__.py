"""Internal: the HTTP proxy, and how a replica answers it."""
