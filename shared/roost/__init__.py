"""Roost: a cluster control plane with Ray's Python API."""
