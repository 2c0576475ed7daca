"""A floor on the cluster's size."""

from roost.sdk.cluster import request_resources

__all__ = ["request_resources"]
