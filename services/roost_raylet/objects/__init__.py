"""The objects that this node owns or borrows, and where their values are stored.

These are state machines. `table` counts references and passes values to those who wait, `lending`
serves borrowers, and `pins` keeps references that are on their way. `owners` knows which node owns
each object, and `owner_search` finds that out. `lineage` remembers how results were made, and
`copy_tracker` where the copies of large values are. `losses` takes back values that have lost their
last copy, and `freeing` those that a program gives up.

The rest do I/O, and `awaiting` lets them wait for the table. `blobs` keeps large values and copies
them between nodes, and `small_values` does so for the others. `store` decides between memory and
disk, `spill` writes small values there, and `spare_files` reuses the pages of freed blobs.
`actor_backups` keeps in Redis the objects that an actor is built from, and `backup_copies` stores
them again if Redis loses them.
"""
