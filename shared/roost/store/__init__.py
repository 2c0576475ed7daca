"""Internal: Redis, which holds the log, the streams and the leader's lock."""
