"""Internal: a cluster on this machine, as its supervisor and the commands both see it."""
