"""The entry points of `roost.config`: one module for each kind of file that a user can give.

`cluster` reads a cluster file in any format, `prices` a prices file and `workload` a workload file.
"""
