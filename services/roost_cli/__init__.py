"""Internal: the `roost` command."""
