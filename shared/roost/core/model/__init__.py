"""The values that every layer shares: amounts, shapes, labels, specs, states and reason codes.

This is the core's lowest layer. It knows nothing of the cluster's state, so the SDK and the
services use it too. It also has a few small helpers for text, names and caching.
"""
