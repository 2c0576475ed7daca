"""The providers, each of which launches, lists and terminates instances on one platform.

`interface` is their contract, and `process`, `docker`, `kubernetes`, `ec2` and `gce` implement it.
They share `join_config`, which is what a raylet needs to join, and `launch_locations`. The last two
also share `cloud`. A provider never reads the log or the cluster's state.
"""
