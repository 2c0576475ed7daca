"""Internal: the supervisor, which starts, restarts and stops a local cluster's services.

`roost up`, `roost run --cluster` and `init()` start it through
`roost.local_cluster.supervisor_process`. `startup` says which services run, `supervisor` keeps them
running, and `starter` hears when to stop. The other modules prepare Redis, ports and logs.
A script's first task waits for this process, so whatever is slow to import is imported late.
"""
