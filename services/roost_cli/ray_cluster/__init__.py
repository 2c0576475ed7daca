"""`roost why --ray`: read a running Ray cluster, and put Roost's own reasons to it."""
