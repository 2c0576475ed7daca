"""How a node leaves on purpose without losing the objects and actors that others need.

`departure` decides when the node goes, and runs a `handover` until then. That moves the primary
copies of blobs to other nodes, and keeps an `ownership_transfer` up to date at the head, where
`transfer_receiver` applies it once the node has gone.
"""
