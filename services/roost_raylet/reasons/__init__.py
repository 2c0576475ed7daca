"""Finds why work waits, in the cases that only a raylet can know.

`why` answers `roost.why`, from where `locating` finds a task and what the GCS adds. `wait_scan`
lists waiting tasks for the node's reports, and `call_queues` explains an actor's queue on its host.
`worker_waits` reports what blocked workers wait for, which `tracing` finds at the objects' owners.
"""
