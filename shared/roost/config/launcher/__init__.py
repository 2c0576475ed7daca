"""Reads Ray's cluster-launcher YAML, with the keys that Roost adds to it.

`cluster` is the entry point. `forms` finds the node types in each form of the file,
`node_resources` works out their resources, and `advice` warns about keys and commands. `setup`
reads how a cloud's machines are set up, with `container` and `file_mounts`. `aws` and `gcp` know
each cloud's own keys.
"""
