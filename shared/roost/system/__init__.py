"""Internal: what Roost's processes need from Python and the operating system.

`service`, `log_setup`, `lean_imports` and `open_files` set up a service's process. `clock`, `ids`,
`concurrency` and `errors` are used throughout. `processes` and `failure_summary` look at other
processes. Nothing here talks to Redis or uses gRPC.
"""
