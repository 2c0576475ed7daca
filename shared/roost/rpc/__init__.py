"""Internal: gRPC channels, servers and TLS."""
