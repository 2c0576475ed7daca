"""Runtime environments: building their parts, and caching them on this node."""
