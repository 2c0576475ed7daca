"""Builds runtime environments on this node, and caches them.

An environment consists of artifacts: unpacked archives, and a virtual environment with packages.
`preparation` gathers those for a lease, `cache` shares them among leases, and `builds` runs the
process that makes one. `local_packages` notices changes to local files that requirements name, and
`variables` expands `env_vars`. `submitted` makes the environment of a submitted job, whose uploads
`fetches` copies here. `download` is the program that gets an archive from a URL.
"""
