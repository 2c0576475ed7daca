"""The scale benchmark: the real GCS, Redis and autoscaler, driven by thousands of simulated
raylets.

`run` has the phases, `workload` the work, `fleet` and `raylet` the simulation, and `table` the
report.
"""
