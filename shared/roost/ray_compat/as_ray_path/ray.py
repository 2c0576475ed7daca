"""The module that a subprocess of an `--as-ray` script finds for `import ray`.

Its folder is on that process's path. Importing it puts Roost in its place.
"""

from roost.ray_compat import as_ray

as_ray.replace_stand_in()
