"""What a subprocess of an `--as-ray` script finds for `import ray`. Roost then takes its place."""

from roost.ray_compat import as_ray

as_ray.install()
