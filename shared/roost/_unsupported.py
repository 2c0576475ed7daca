"""The parts of Ray that Roost lacks, each with the nearest way to do the same here.

Whatever refuses a module, a name, an option or a key takes its words from `refusal`.
"""

from typing import NoReturn

_ADDRESS = "set ROOST_ADDRESS to the HOST:PORT of the head"
_AS_RAY = "run the program with `roost run --as-ray`, which loads it from Ray's wheel"
_BACKPRESSURE = "bound a generator with _generator_backpressure_num_objects"
_CLUSTER_FILE = "start and end clusters with `roost up FILE` and `roost down`"
_DEBUG = "debug the plain function in the driver, as f._function(...)"
_IDS = "use the ids that get_runtime_context() gives as text"
_IMAGE = "install the packages with 'pip' or 'uv', or put them in the image of a node type"
_INIT = "connect with init('HOST:PORT')"
_ISOLATION = "limit the node's container, and offer less with num_cpus and _memory"
_LABELS = "tell nodes apart with labels"
_NO_COMPILING = "call execute() on the graph itself"
_NO_SETTINGS = "Ray's settings do not apply. To spill elsewhere, pass object_spilling_directory"
_NO_TRANSPORT = "pass tensors as ordinary values, or send them with ray.util.collective"
_NODES = "read it from nodes()"
_OWN_DEPLOYMENT = "serve the model from a deployment of your own"
_PROFILER = "run the profiler's own command around a script, with `roost submit`"
_PYTHON_ONLY = "Roost runs only Python, so call other languages from a Python task"
_RUN_AGAIN = "run the command again after each change"
_STANDARD_LOGGING = "set up Python's logging in your code, or in a worker_process_setup_hook"
_STATE = "use list_tasks(), list_actors(), list_nodes() or `roost status --json`"
_TLS_PROXY = "put a proxy that ends TLS in front of Serve's"
_TRACING = "set up OpenTelemetry in a worker_process_setup_hook"

_NEAREST_WAYS = {
    # Modules and names. A path stands for all that is inside it too.
    "ray.ActorClassID": _IDS,
    "ray.ClientBuilder": _INIT,
    "ray.FunctionID": _IDS,
    "ray.Language": _PYTHON_ONLY,
    "ray.LoggingConfig": _STANDARD_LOGGING,
    "ray.UniqueID": _IDS,
    "ray.WorkerID": _IDS,
    "ray.actor.ActorClassInheritanceException": "catch TypeError",
    "ray.actor.method": "use ray.method",
    "ray.air": _AS_RAY,
    "ray.autoscaler": _CLUSTER_FILE,
    "ray.available_resources_per_node": _NODES,
    "ray.client": _INIT,
    "ray.cpp_function": _PYTHON_ONLY,
    "ray.cross_language": _PYTHON_ONLY,
    "ray.dag": _NO_COMPILING,
    "ray.dag.plot": "walk the graph with get_args() and get_kwargs()",
    "ray.data": _AS_RAY,
    "ray.exceptions": "Roost never raises it, so catch RayError",
    "ray.experimental.channel": _NO_COMPILING,
    "ray.experimental.collective": _NO_TRANSPORT,
    "ray.experimental.compiled_dag_ref": _NO_COMPILING,
    "ray.experimental.rdt": _NO_TRANSPORT,
    "ray.experimental.set_resource": "give resources to a node type, or to `roost raylet`",
    "ray.java_actor_class": _PYTHON_ONLY,
    "ray.java_function": _PYTHON_ONLY,
    "ray.job_submission": "use `roost submit`, or run Ray's client without --as-ray",
    "ray.llm": _OWN_DEPLOYMENT,
    "ray.rllib": _AS_RAY,
    "ray.scripts": _CLUSTER_FILE,
    "ray.serve.llm": _OWN_DEPLOYMENT,
    "ray.total_resources_per_node": _NODES,
    "ray.train": _AS_RAY,
    "ray.tune": _AS_RAY,
    "ray.util.client": _INIT,
    "ray.util.collective": _AS_RAY,
    "ray.util.dask": _AS_RAY,
    "ray.util.debugpy": _DEBUG,
    "ray.util.get_node_instance_id": "`roost status --json` lists the instances",
    "ray.util.iter": _AS_RAY,
    "ray.util.joblib": _AS_RAY,
    "ray.util.multiprocessing": _AS_RAY,
    "ray.util.pdb": _DEBUG,
    "ray.util.ray_debugpy": _DEBUG,
    "ray.util.rpdb": _DEBUG,
    "ray.util.state": _STATE,
    "ray.util.tracing": _TRACING,
    "ray.workflow": "build a graph with .bind(), and save its results yourself",
    # The commands and options of `serve`.
    "serve --address": _ADDRESS,
    "serve --reload": _RUN_AGAIN,
    "serve -a": _ADDRESS,
    "serve -r": _RUN_AGAIN,
    "serve build": "write the config file by hand, or give the import path to `roost serve deploy`",
    "serve config": "`roost serve status` shows what runs",
    "serve start": "Serve starts with its first application, and takes http_options from its file",
    # The members of classes.
    "Cluster": "once connected, read the cluster with nodes() or from what init() returns",
    "ClusterNode": "once connected, read it from nodes(), and end it with remove_node()",
    "DAGNode": "give options and arguments with .options(...).bind(...), and then call execute()",
    "PlacementGroup.empty": "use None for no group",
    "PlacementGroup.is_empty": "no group is empty, so test for None",
    "RuntimeContext.current_placement_group_id": "use get_placement_group_id()",
    "RuntimeContext.get": "use get_job_id(), get_node_id() and the like",
    "RuntimeContext.get_resource_ids": "use get_accelerator_ids()",
    "RuntimeContext.get_runtime_env_string": "use json.dumps on its runtime_env",
    "RuntimeEnv": "it is a dict, so read its keys or pass it to json.dumps",
    # Options, methods, and the keys of a runtime environment.
    "_actor_generator_backpressure_num_objects": _BACKPRESSURE,
    "_disable_job_level_lineage_reconstruction": "give the tasks max_retries=0",
    "_fail_on_unavailable": "wait for the result with a timeout, and then cancel the work",
    "_metrics_export_port": "pass include_dashboard=True, and read the dashboard's /metrics",
    "_node_name": _LABELS,
    "_num_objects_per_yield": _BACKPRESSURE,
    "_plasma_directory": _NO_SETTINGS,
    "_system_config": _NO_SETTINGS,
    "_tracing_startup_hook": _TRACING,
    "cgroup_path": _ISOLATION,
    "conda": _IMAGE,
    "container": _IMAGE,
    "enable_resource_isolation": _ISOLATION,
    "enable_tensor_transport": _NO_TRANSPORT,
    "experimental_compile": _NO_COMPILING,
    "grpc_options": "use HTTP, or a handle",
    "image_uri": _IMAGE,
    "java_jars": _PYTHON_ONLY,
    "jvm_options": _PYTHON_ONLY,
    "local_mode": "call the plain function or class, or use init(num_cpus=1)",
    "logging_config": _STANDARD_LOGGING,
    "max_concurrent_queries": "use max_ongoing_requests",
    "node_name": _LABELS,
    "nsight": _PROFILER,
    "rocprof_sys": _PROFILER,
    "route_prefix": "pass it to serve.run",
    "ssl_ca_certs": _TLS_PROXY,
    "ssl_certfile": _TLS_PROXY,
    "ssl_keyfile": _TLS_PROXY,
    "ssl_keyfile_password": _TLS_PROXY,
    "system_reserved_cpu": _ISOLATION,
    "system_reserved_memory": _ISOLATION,
    "target_num_ongoing_requests_per_replica": "use target_ongoing_requests",
    "tensor_transport": _NO_TRANSPORT,
    "topology_strategy": "choose each bundle's nodes with bundle_label_selector",
    "tracing_config": _TRACING,
    "with_tensor_transport": _NO_TRANSPORT,
}
_PRIVATE = "it is private to Ray, and Roost has only the private names that Ray's libraries use"


def nearest_way(key: str) -> str | None:
    """Return what to do in place of this option, or of the module or name at this path."""
    path = key
    while path and path not in _NEAREST_WAYS:
        path = path.rpartition(".")[0]
    return _NEAREST_WAYS[path] if path else _PRIVATE if "._" in key else None


def refusal(key: str, subject: str = "") -> str:
    """Return the error's words for what Roost lacks. They call it `subject`, or else by its key."""
    way = nearest_way(key)
    return f"Roost does not support {subject or key}{f': {way}' if way else ''}"


def refuse_member(self: object, name: str) -> NoReturn:
    """The `__getattr__` of a class that lacks some of the members of Ray's."""
    raise AttributeError(refusal(f"{type(self).__name__}.{name}"))
