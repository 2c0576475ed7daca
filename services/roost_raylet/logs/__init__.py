"""Keeps what this node's workers print, and the raylet's own log, so that they outlive the node.

`keeper` takes the output and passes it on, to Redis and to the `files` on this machine. Until then
it waits in a `buffer`, which cuts a flood.
"""
