"""The public functions that ask about the cluster's nodes and waiting work, or request capacity."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from roost import protocol as p
from roost._pickled import public
from roost.core.model.quantities import GPU, OBJECT_STORE_MEMORY, to_numbers, to_units
from roost.core.model.shapes import Shape
from roost.core.model.states import NodeState
from roost.internal.calls_pb2 import Call, Floor
from roost.internal.types_pb2 import ShapeCount
from roost.sdk.api import node_pins, options
from roost.sdk.api.actor_handles import ActorHandle
from roost.sdk.api.generators import ObjectRefGenerator, awaited_ref
from roost.sdk.api.placement_groups import PlacementGroup
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.client import runtime
from roost.sdk.client.refs import ObjectRef
from roost.v1.status_pb2 import Node


@public("roost")
def why(
    demand: ObjectRef[Any] | ObjectRefGenerator[Any] | ActorHandle[Any] | PlacementGroup,
) -> p.Reason | None:
    """Return the reason why a task, actor or placement group waits, or None if it does not.

    For a task, pass a reference to its result. The `Reason` has a code, an outlook, a detail and a
    fix.
    """
    question: p.Question[p.WhyAnswer]
    if isinstance(demand, ObjectRef | ObjectRefGenerator):
        question = p.WhyObject(runtime.session().id_of(awaited_ref(demand)))
    elif isinstance(demand, ActorHandle):
        question = p.WhyActor(runtime.session().id_of(demand._roost_ref))
    elif isinstance(demand, PlacementGroup):
        question = p.WhyGroup(demand.id.hex())
    else:
        raise TypeError(f"why takes an ObjectRef, an actor's handle or a group, not {demand!r}")
    return runtime.session().ask(question).reason


@public("roost")
def nodes() -> list[dict[str, Any]]:
    """Return a dict for each of the cluster's nodes, including those that died lately.

    The keys are Ray's, such as NodeID, Alive, Resources and Labels.
    """
    return [node_row(node) for node in _nodes()]


@public("roost")
def cluster_resources() -> dict[str, float]:
    """Return the total amount of each resource on the nodes that have not died."""
    return _total(_as_listed(node.total, node) for node in _nodes() if node.state != NodeState.DEAD)


@public("roost")
def available_resources() -> dict[str, float]:
    """Return the free amount of each resource. A resource with nothing free is left out."""
    return _total(
        _as_listed(node.available, node) for node in _nodes() if node.state == NodeState.ALIVE
    )


@public("roost.autoscaler.sdk")
@plain_errors()
def request_resources(
    num_cpus: int | None = None,
    bundles: list[dict[str, float]] | None = None,
    bundle_label_selectors: list[dict[str, str]] | None = None,
) -> None:
    """Ask the autoscaler to keep the cluster large enough for these CPUs and bundles.

    The request lasts until the job ends or makes another, so a call with no arguments withdraws it.
    `bundle_label_selectors` has one selector for each bundle.
    """
    counts: Counter[Shape] = Counter()
    if num_cpus is not None:
        options.whole_number(0)("num_cpus", num_cpus)
    cpus = to_units(num_cpus or 0, "num_cpus")
    if not isinstance(bundles, list | None):
        raise TypeError(f"bundles must be a list of dicts, not {bundles!r}")
    selectors = bundle_label_selectors or [{}] * len(bundles or [])
    if len(selectors) != len(bundles or []):
        raise ValueError("bundle_label_selectors must have one selector for each of the bundles")
    counts.update(map(Shape.parse, bundles or [], selectors))
    shapes = [ShapeCount(shape=s.to_proto(), count=n) for s, n in counts.items() if n and any(s)]
    session = runtime.session()
    session.call(Call(request_resources=Floor(job_id=session.job.id, shapes=shapes, cpus=cpus)))


@public("roost")
def get_gpu_ids() -> list[int | str]:
    """Return the GPUs of the running task or actor: the ones in its CUDA_VISIBLE_DEVICES."""
    return list(runtime.process.assigned.devices.get(GPU, []))


@public("roost.util")
def get_node_ip_address() -> str:
    """Return the hostname or IP address at which the other nodes reach this process's node."""
    return node_pins.host_and_port(p.address_of(runtime.session().home))[0]


def _nodes() -> Iterable[Node]:
    return runtime.session().call(Call(list_nodes=True)).status.nodes


def _total(offers: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return exact sums. What is free is no request, so it may be 1.3 GPUs."""
    units: Counter[str] = Counter()
    for offer in offers:
        units.update({name: to_units(amount, name) for name, amount in offer.items() if amount > 0})
    return to_numbers(sorted(units.items()))


def _as_listed(amounts: Mapping[str, float], node: Node) -> dict[str, float]:
    """Return a node's amounts with its object store's cap, and under `--as-ray` its `node:...`.

    Programs written for Ray look among a node's resources for the name to pin work to.
    """
    listed = node_pins.names_of(node) if runtime.process.as_ray else []
    # Where a node type declares it, bundles can reserve some.
    reserved = node.total.get(OBJECT_STORE_MEMORY, 0) - amounts.get(OBJECT_STORE_MEMORY, 0)
    store = {OBJECT_STORE_MEMORY: max(node.object_store_memory - reserved, 0.0)}
    return dict(amounts) | store | dict.fromkeys(listed, 1.0)


def node_row(node: Node) -> dict[str, Any]:
    """Return a node as `nodes` shows it."""
    host, port = node_pins.host_and_port(node.address)
    alive = node.state != NodeState.DEAD
    return {
        "NodeID": node.id,
        "NodeType": node.type,
        "IsHead": node.head,
        "State": node.state,
        "Available": _as_listed(node.available, node) if alive else {},
        "Alive": alive,
        "alive": alive,
        "NodeManagerAddress": host,
        "NodeManagerHostname": node.hostname,
        "NodeManagerPort": port,
        "NodeName": host,
        "DeathReasonMessage": "" if alive else node.detail,
        "Resources": _as_listed(node.total, node) if alive else {},
        "Labels": dict(node.labels),
    }
