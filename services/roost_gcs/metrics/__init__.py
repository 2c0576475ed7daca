"""The metrics: what the leader counts, the levels that it reads, and their text."""
