"""A whole cluster in one process: the production core, with virtual raylets, provider and clock.

`cluster` drives the others, and checks `invariants` after every batch. The transcripts, the
simulator and many unit tests run on it.
"""
