"""Nodes as EC2 instances, launched from a launcher file's node_config."""

from roost_autoscaler.providers.ec2.provider import Ec2Provider

__all__ = ["Ec2Provider"]
