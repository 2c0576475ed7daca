"""A floor on the cluster's size."""

from roost.sdk.api.cluster import request_resources

__all__ = ["request_resources"]
