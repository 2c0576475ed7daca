"""The models of `roost.simulation`, with the faults that tests give them.

`cluster` drives the others, and checks `invariants` after every batch. The transcripts, the
simulator and many unit tests run on it. `bare_cluster` has no raylets and no checks.
"""
