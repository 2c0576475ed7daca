"""Serve: deployments whose replicas answer calls and HTTP, under the names of Ray Serve."""
