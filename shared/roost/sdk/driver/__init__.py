"""`init` and `shutdown`: how a script finds its cluster, and becomes a job there."""
