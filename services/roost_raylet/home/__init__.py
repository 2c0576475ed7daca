"""As home: the tasks, actors and generators of the drivers and workers attached to this node."""
