"""Internal: what the supervisor, the CLI and `init()` share about a cluster on this machine.

`supervisor_process` starts the supervisor and reads what it says. `services` has the services'
command lines. `process_records`, `stored_cluster` and `log_files` describe what such a cluster
keeps in its state directory, and `teardown` stops a cluster from those files alone.
`encryption` decides whether a cluster has TLS, and `certificates` provides what that takes.
"""
