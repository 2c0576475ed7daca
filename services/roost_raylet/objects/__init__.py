"""The objects that this node owns or borrows, and where their values are stored.

`table` counts references and passes values to those who wait. `blobs` keeps large values and copies
them between nodes. `store` decides between memory and disk, and `spill` writes small values there.
"""
