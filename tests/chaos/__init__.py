"""Chaos tests: a real cluster runs under load while a seeded series of faults hits it.

`rig` starts the cluster and the `load`, which works at the `pace` that the rig sets. `faults`,
`survival` and `loss` break things, and `checks` says what must hold afterwards, from the load's
`journal` and the `witness`'s copy of the log. `make test-recovery` runs a few faults, and
`python -m tests.chaos` a long `series`.
"""
