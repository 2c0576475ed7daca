"""Internal: readers that turn a cluster file into a cluster spec."""
