"""Internal: every decision of the cluster, with no I/O, clock or randomness."""
