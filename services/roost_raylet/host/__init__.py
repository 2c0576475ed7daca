"""Runs the leases that the GCS grants on this node, which is their host.

`leases` keeps them all and routes pushed tasks to them. `lease` and `worker_lease` are the base
classes of `task_lease`, `actor_lease` and `job_lease`. `workers` starts and pools the processes,
`inputs` sends arguments ahead to them, and `memory_monitor` kills one when memory runs short.
`custom_start` watches a worker whose start runs a user's code, and `worker_output` reads what a
worker prints.
"""
