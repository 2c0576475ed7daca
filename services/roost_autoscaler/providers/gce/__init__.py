"""The Compute Engine provider, which launches each node from a launcher file's node_config.

`provider` implements the contract, and keeps what it knows of machines in `inventory`. `lookups`,
`request` and `scripts` build a launch. `api` makes the calls, and `errors` classifies their
failures.
"""
