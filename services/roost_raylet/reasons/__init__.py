"""Why work waits: the parts of the answer that only a raylet knows."""
