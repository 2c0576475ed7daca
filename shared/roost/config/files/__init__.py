"""The entry points of `roost.config`: one module for each kind of file that a user can give.

`cluster` reads a cluster file in any format, `prices` a prices file, `workload` a workload file and
`serve` Serve's config file.
"""
