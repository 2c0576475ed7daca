"""Internal: Redis streams, gRPC plumbing, logging, and where a cluster keeps its state."""
