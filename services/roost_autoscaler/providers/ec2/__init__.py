"""The EC2 provider, which launches each node from a launcher file's node_config.

`provider` implements the contract, and keeps what it knows of machines in `inventory`. `listing`
finds them. `lookups`, `request` and `user_data` build a launch. `api` makes the calls, and `errors`
classifies their failures.
"""
