"""Internal: what makes `import ray` give Roost, under `roost run --as-ray`.

`as_ray` installs the aliases in a process. The folder `as_ray_path` passes them on to subprocesses.
"""
