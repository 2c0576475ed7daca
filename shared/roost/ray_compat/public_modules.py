"""Lists Roost's public modules, and the names that `--as-ray` gives them."""

PUBLIC_MODULES = (
    "roost",
    "roost.actor",
    "roost.autoscaler",
    "roost.autoscaler.sdk",
    "roost.cloudpickle",
    "roost.dag",
    "roost.exceptions",
    "roost.experimental",
    "roost.internal",
    "roost.remote_function",
    "roost.runtime_context",
    "roost.runtime_env",
    "roost.types",
    "roost.util",
    "roost.util.accelerators",
    "roost.util.actor_pool",
    "roost.util.metrics",
    "roost.util.placement_group",
    "roost.util.queue",
    "roost.util.scheduling_strategies",
)
# Workers start with those loaded, and not with the ones for drivers, the state API or Serve's.
DRIVER_MODULES = ("roost.cluster_utils", "roost.job_config", "roost.util.client_connect")
STATE_MODULES = (
    "roost.util.state",
    "roost.util.state.api",
    "roost.util.state.common",
    "roost.util.state.exception",
)
SERVE_MODULES = (
    "roost.serve",
    "roost.serve.config",
    "roost.serve.context",
    "roost.serve.exceptions",
    "roost.serve.handle",
    "roost.serve.metrics",
    "roost.serve.schema",
)
ALL_MODULES = PUBLIC_MODULES + DRIVER_MODULES + STATE_MODULES + SERVE_MODULES
# For each module of Ray's, the one of Roost's that has its public names.
ALIASES = {"ray" + name.removeprefix("roost"): name for name in ALL_MODULES}
# Other paths by which programs import public names, the first as Ray's own manual does.
ALIASES |= {
    "ray._raylet": "roost",
    "ray.autoscaler.sdk.sdk": "roost.autoscaler.sdk",
    "ray.dag.class_node": "roost.dag",
    "ray.dag.dag_node": "roost.dag",
    "ray.dag.function_node": "roost.dag",
    "ray.dag.input_node": "roost.dag",
    "ray.dag.output_node": "roost.dag",
    "ray.experimental.locations": "roost.experimental",
    "ray.experimental.state": "roost.util.state",
    "ray.experimental.state.api": "roost.util.state.api",
    "ray.experimental.queue": "roost.util.queue",
    "ray.runtime_env.runtime_env": "roost.runtime_env",
    "ray.serve.api": "roost.serve",
    "ray.serve.deployment": "roost.serve",
    "ray.util.check_serialize": "roost.util",
    "ray.util.helpers": "roost.util",
    "ray.util.serialization": "roost.util",
}
