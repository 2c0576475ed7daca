"""A user's program that leaves detached actors and Serve applications in a cluster.

`stored_fixtures.py` runs a copy as a script, so that its classes are pickled by value, and stores
the cluster. `test_stored_programs.py` calls what it left. The arguments are a namespace, and "ray"
under `--as-ray`. It uses only documented names, so that any release can run it.
"""

import asyncio
import sys
import time

from fastapi import APIRouter, Depends, FastAPI
from pydantic import BaseModel

import roost
from roost import get, serve
from roost.actor import ActorHandle
from roost.runtime_env import RuntimeEnv, RuntimeEnvConfig
from roost.serve.config import AutoscalingConfig
from roost.serve.handle import DeploymentHandle
from roost.util import ActorPool, placement_group
from roost.util import scheduling_strategies as strategies
from roost.util.queue import Empty, Queue

NAMESPACE = sys.argv[1]
AS_RAY = sys.argv[2:] == ["ray"]
if AS_RAY:
    import ray
else:
    ray = roost

LASTING = {"lifetime": "detached", "max_restarts": -1, "num_cpus": 0}
SMALL = {"num_cpus": 0}

STARTED = ray.init(namespace=NAMESPACE)


@ray.remote(num_cpus=0, retry_exceptions=[ray.exceptions.GetTimeoutError])
def double(number):
    return 2 * number


@ray.remote(num_cpus=0)
def count_to(limit):
    yield from range(limit)


@ray.remote(num_cpus=0)
def read_variable(name):
    import os

    return os.environ[name]


@ray.remote(num_cpus=0)
class Adder:
    def __init__(self, base=0):
        self.base = base

    def add(self, number):
        return self.base + number

    @ray.method(num_returns=2)
    def pair(self):
        return self.base, self.base


class Refused(ray.exceptions.RayError):
    """A user's own error, which inherits from one of Roost's."""


def error_of(ref):
    try:
        get(ref)
    except ray.exceptions.RayTaskError as error:
        return error


GROUP = placement_group([{"CPU": 0.1}], name="bundles", lifetime="detached")
get(GROUP.ready())
ADDER = Adder.options(name="adder", **LASTING).remote(10)
QUEUE = Queue(actor_options={"name": "queue", **LASTING})
CONTEXT = ray.get_runtime_context()
PLACED = {
    "selector": double.options(label_selector={"zone": "!in(far,away)"}),
    "spread": double.options(scheduling_strategy="SPREAD"),
    "affinity": double.options(
        scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(CONTEXT.node_id, soft=True)
    ),
    "labels": double.options(
        scheduling_strategy=strategies.NodeLabelSchedulingStrategy(
            {"zone": strategies.NotIn("far")}
        )
    ),
    "group": double.options(
        scheduling_strategy=strategies.PlacementGroupSchedulingStrategy(GROUP, 0)
    ),
}


@ray.remote
class Keeper:
    """Its globals and its arguments hold an instance of each public class that can be pickled."""

    def __init__(self, given, kept):
        self.given = given
        self.kept = kept

    def objects(self):
        # cloudpickle takes these names for uses of modules under `roost`, and pickles those too.
        self.bus = self.core = self.sdk = self.ids = self.refs = self.shapes = self.protocol = None
        ready, _ = roost.wait([ray.put(1)])
        return [get(ready[0]), self.given, roost.get(self.kept["ref"])]

    def tasks(self):
        return {name: get(function.remote(2)) for name, function in PLACED.items()}

    def generators(self):
        return [get(ref) for ref in count_to.remote(3)]

    def stream(self, limit):
        yield from range(limit)

    def actors(self):
        adder: ActorHandle = Adder.options(max_restarts=1).remote(1)
        return [get(adder.add.remote(1)), get(list(adder.pair.remote()))]

    def handles(self):
        methods = [ADDER.add, self.kept["handle"].add, self.kept["method"]]
        return [get(each.options(max_task_retries=-1).remote(1)) for each in methods]

    def group(self):
        return [GROUP.wait(), GROUP.bundle_specs, ray.util.get_placement_group("bundles") == GROUP]

    def queue(self):
        QUEUE.put("item")
        item = QUEUE.get()
        try:
            QUEUE.get_nowait()
        except Empty:
            return [item, "empty"]

    def pool(self):
        return list(self.kept["pool"].map(lambda actor, number: actor.add.remote(number), [1, 2]))

    def environment(self):
        return get(read_variable.options(runtime_env=self.kept["env"]).remote("KEPT"))

    def identifiers(self):
        return [(type(each).__name__, each == type(each)(each.hex())) for each in self.kept["all"]]

    def errors(self):
        timeout, refused, raised = self.kept["errors"]
        return [
            isinstance(timeout, ray.exceptions.GetTimeoutError),
            isinstance(refused, Refused),
            isinstance(raised, ray.exceptions.RayTaskError) and isinstance(raised, TypeError),
        ]

    def answers(self):
        generated = [get(ref) for ref in self.kept["dynamic"]]
        return [generated, self.kept["reason"].outlook, STARTED.dashboard_url]

    def callables(self):
        submit, as_text, decorate = self.kept["callables"]
        return [get(submit(2)), as_text(), get(decorate(lambda: 3).remote())]

    def context(self):
        own = ray.get_runtime_context().current_actor
        return [CONTEXT.get_actor_name(), own == ray.get_actor("keeper")]

    def operators(self):
        return [each.values for each in self.kept["operators"]]

    def deploy(self):
        handle = serve.run(self.kept["application"], name=f"{NAMESPACE}-later", route_prefix=None)
        return handle.remote(2).result()

    @ray.method(num_returns=2)
    def pair(self):
        return 1, 2


@ray.remote
class Waiter:
    async def doubled(self, number):
        await asyncio.sleep(0)
        return await double.remote(number)

    async def stream(self, limit):
        for number in range(limit):
            yield number


@ray.remote(concurrency_groups={"io": 2}, max_concurrency=2)
class Threaded:
    @ray.method(concurrency_group="io")
    def doubled(self, number):
        return ray.get(double.remote(number))


@serve.deployment(ray_actor_options=SMALL, user_config={"factor": 3})
class Scaler:
    def reconfigure(self, config):
        self.factor = config["factor"]

    def __call__(self, number):
        return self.factor * number


@serve.deployment(
    ray_actor_options=SMALL | {"runtime_env": RuntimeEnv(env_vars={"KEPT": "yes"})},
    autoscaling_config=AutoscalingConfig(max_replicas=2, aggregation_function="max"),
)
class Composed:
    def __init__(self, scaler: DeploymentHandle, function):
        self.scaler = scaler
        self.function = function

    async def __call__(self, number):
        scaled = await self.scaler.remote(number)
        return [await self.function.remote(scaled), serve.get_replica_context().deployment]


@serve.deployment(ray_actor_options=SMALL | {"resources": {"licence": 1}})
class Unfinished:
    """Its replica is still waiting when the cluster is stored, since no node type has a licence."""

    def __call__(self):
        return "started"


class Order(BaseModel):
    count: int


api, router = FastAPI(), APIRouter(prefix="/router")


@router.post("/orders")
def order(order: Order, unit: str = Depends(lambda: "boxes")):
    return f"{order.count} {unit}"


@serve.deployment(ray_actor_options=SMALL)
@serve.ingress(api)
class Web:
    def __init__(self, greeting):
        self.greeting = greeting

    @api.get("/hello/{who}")
    def hello(self, who: str):
        return f"{self.greeting} {who}"

    @router.get("/greeting")
    def read_greeting(self):
        return self.greeting


api.include_router(router)

impossible = double.options(resources={"missing": 1}).remote(1)
while not (reason := roost.why(impossible)) or reason.outlook != "never":
    time.sleep(0.1)
ray.cancel(impossible)
kept = {
    "reason": reason,
    "dynamic": get(count_to.options(num_returns="dynamic").remote(2)),
    "callables": [double.remote, ray.JobID("ab").hex, ray.remote(num_cpus=0)],
    "ref": ray.put("inside"),
    "handle": ADDER,
    "method": ADDER.add,
    "pool": ActorPool([ADDER]),
    "env": RuntimeEnv(env_vars={"KEPT": "yes"}, config=RuntimeEnvConfig(setup_timeout_seconds=60)),
    "all": [CONTEXT.job_id, CONTEXT.node_id, GROUP.id, ray.ActorID("ab"), ray.TaskID("ab")],
    "errors": [ray.exceptions.GetTimeoutError("late"), Refused(), error_of(double.remote(None))],
    "operators": [strategies.In("near"), strategies.NotIn("far")],
    "application": Scaler.bind(),
}
actors = [
    Keeper.options(name="keeper", **LASTING).remote(ray.put("given"), kept),
    Waiter.options(name="waiter", **LASTING).remote(),
    Threaded.options(name="threaded", **LASTING).remote(),
]
get([actor.__ray_ready__.remote() for actor in actors])
if not AS_RAY:
    serve.start(http_options={"port": 0})
serve.run(Composed.bind(Scaler.bind(), double), name=NAMESPACE, route_prefix=None)
if not AS_RAY:
    serve.run(Web.bind("hello"), name="web", route_prefix="/web")
    serve.run(Unfinished.bind(), name="unfinished", route_prefix=None, _blocking=False)
    while not serve.status().applications["unfinished"].waiting:
        time.sleep(0.1)
