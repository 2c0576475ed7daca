"""What this machine offers a raylet.

`detect` finds its resources and `memory` measures their use, both with the help of `cgroups`.
`devices` confines work to its accelerators, `folder` makes the raylet's private folder, and
`limits` reads settings from the environment.
"""
