"""Internal: the state directory, ROOST_HOME, and the files that a cluster keeps there."""
