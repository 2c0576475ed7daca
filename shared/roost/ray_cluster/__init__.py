"""Internal: reads a running Ray cluster, and gives its waiting work Roost's reasons."""
