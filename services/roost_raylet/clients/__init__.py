"""The drivers and workers attached to this node, as their home raylet serves them.

`client` handles the messages of one process, and passes them to `home`, `objects` and `reasons`.
`drivers` admits drivers and ends their jobs, and `advice` tells a driver why its work waits.
`kv` is the key-value store that the processes of all nodes share, and `actor_watches` tells a
process of changes in actors' states.
`object_questions` answers what a process asks about objects, such as where they lie.
"""
