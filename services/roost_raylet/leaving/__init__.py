"""How a node leaves on purpose without losing the objects and actors that others need.

`departure` decides when the node goes, and runs a `handover` until then. That has the
`ownership_transfer` move what the node owns to the nodes that need it, and then moves the primary
copies of blobs. `transfer_receiver` is the side of the nodes that stay.
"""
