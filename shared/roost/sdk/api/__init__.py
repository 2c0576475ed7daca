"""Ray's Python API: tasks, actors, objects and placement groups."""
