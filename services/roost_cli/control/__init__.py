"""Talking to a cluster, or to an export of its log."""
