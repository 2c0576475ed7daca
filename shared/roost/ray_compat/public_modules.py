"""Lists Roost's public modules, and the names that `--as-ray` gives them."""

PUBLIC_MODULES = (
    "roost",
    "roost.actor",
    "roost.autoscaler",
    "roost.autoscaler.sdk",
    "roost.cloudpickle",
    "roost.exceptions",
    "roost.remote_function",
    "roost.runtime_context",
    "roost.runtime_env",
    "roost.types",
    "roost.util",
    "roost.util.accelerators",
    "roost.util.actor_pool",
    "roost.util.placement_group",
    "roost.util.queue",
    "roost.util.scheduling_strategies",
)
# Serve's public modules are listed apart, as workers start with only the others loaded.
SERVE_MODULES = (
    "roost.serve",
    "roost.serve.config",
    "roost.serve.context",
    "roost.serve.exceptions",
    "roost.serve.handle",
    "roost.serve.schema",
)
# For each module of Ray's, the one of Roost's that has its public names.
ALIASES = {"ray" + name.removeprefix("roost"): name for name in PUBLIC_MODULES + SERVE_MODULES}
# Other paths by which programs import public names, the first as Ray's own manual does.
ALIASES |= {
    "ray._raylet": "roost",
    "ray.serve.api": "roost.serve",
    "ray.serve.deployment": "roost.serve",
    "ray.util.check_serialize": "roost.util",
    "ray.util.serialization": "roost.util",
}
