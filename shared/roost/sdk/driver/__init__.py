"""How a script finds its cluster, and becomes a job there. Workers do not import this folder.

`lifecycle` has `init` and `shutdown`. `head_options`, `dashboard_options` and `job_config` check
their arguments. `discovery` finds a running cluster, `throwaway_cluster` starts one if there is
none, and `attach` opens the session. `own_output` copies what the script prints to its job's log.
"""
