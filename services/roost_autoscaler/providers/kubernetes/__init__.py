"""Nodes as pods on Kubernetes, with Volcano where the manifest asks for it."""

from roost_autoscaler.providers.kubernetes.provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
