"""The scale benchmark: real services, driven by thousands of simulated raylets.

The GCS, Redis and the autoscaler are real. `run` has the phases, `workload` the work, `fleet` and
`raylet` the simulation, and `table` the report.
"""
