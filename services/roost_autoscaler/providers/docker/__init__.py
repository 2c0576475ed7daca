"""Nodes as containers on one Docker engine, each limited to what its type declares."""

from roost_autoscaler.providers.docker.provider import DockerProvider

__all__ = ["DockerProvider"]
