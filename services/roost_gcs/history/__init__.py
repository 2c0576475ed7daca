"""Questions about the past, which child processes answer so that the leader need not."""
