"""Builds the cluster's Prometheus metrics in the GCS leader.

`counters` counts events as they are appended, `gauges` reads current values from the state, and
`exposition` turns both into text.
"""
