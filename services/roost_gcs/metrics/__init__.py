"""Collects what the GCS leader adds to the metrics, which `roost.metrics` turns into text.

`counters` counts events as they are appended.
"""
