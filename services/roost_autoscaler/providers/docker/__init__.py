"""The Docker provider, which runs each node as a container limited to what its type declares.

`provider` implements the contract, `settings` reads the cluster file, `container` builds requests
and reads results, and `engine` makes the calls to Docker.
"""
