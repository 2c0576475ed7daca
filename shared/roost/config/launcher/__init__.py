"""Reads Ray's cluster-launcher YAML, with the keys that Roost adds to it.

`cluster` is the entry point. `forms` finds the node types in each form of the file,
`node_resources` works out their resources, `aws` reads what only EC2 needs, and `advice` warns
about keys and commands.
"""
