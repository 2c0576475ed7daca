"""Generated code for the public gRPC API."""
