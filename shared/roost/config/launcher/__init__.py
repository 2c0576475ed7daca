"""Ray's cluster-launcher YAML, with the keys that Roost adds to it."""

from roost.config.launcher.cluster import read

__all__ = ["read"]
