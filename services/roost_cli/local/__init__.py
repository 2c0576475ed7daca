"""Starts and stops a cluster whose head is on this machine.

`preflight`, `resume` and `redis_durability` are checks made before a start. `lifecycle` runs the
supervisor, and `readiness` waits for the first workers. `joining` says how other machines join.
"""
