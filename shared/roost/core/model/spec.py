"""The cluster spec: the one form that every format of cluster file is read into.

It keeps worker counts as the file wrote them. `ClusterSpec.ranges` alone turns them into numbers of
nodes, so that all readers agree on them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from google.protobuf.message import Message

from roost.core.model.errors import InvalidInput
from roost.core.model.labels import checked_labels
from roost.core.model.providers import PROCESS_PROVIDER
from roost.core.model.quantities import MAX_AMOUNT, MEMORY, ONE, check_cap, checked_offer
from roost.internal import types_pb2

MAX_WORKERS = 2**31 - 1
MICROS = 1_000_000
# What plans take a type's memory to be until one of its nodes has detected it: enough for any ask.
UNKNOWN_MEMORY = MAX_AMOUNT * ONE
DEFAULT_QUEUE = "default"
MAX_QUEUES = 1000
_QUEUE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class Dialect(StrEnum):
    """The format of the file that a spec came from, which decides how messages name its caps."""

    LAUNCHER = ""
    KUBERAY = "kuberay"
    LEGACY_HELM = "legacy-helm"


class Bounds(NamedTuple):
    """How many workers of one type the cluster keeps. Each counts the nodes of whole replicas."""

    minimum: int
    maximum: int
    initial: int


@dataclass(frozen=True)
class NodeType:
    """A kind of node that the cluster can launch, with worker counts as the file wrote them."""

    name: str
    resources: Mapping[str, int] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    min_workers: int = 0
    max_workers: int = 0
    initial_workers: int = 0
    # The nodes in one replica, which come and go together.
    hosts: int = 1
    suspended: bool = False
    price_micros: int | None = None
    idle_timeout_ms: int | None = None
    node_config_json: str = ""
    # True if the file states no memory, so that each node offers what it finds, as under Ray. A
    # type that offers nothing else, as a head often does, is meant for no work and offers none.
    detects_memory: bool = False
    # What the last such node to join found, or 0. The fold sets it; it is no part of the file.
    detected_memory: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        if not self.name:
            raise InvalidInput("a node type needs a name")
        object.__setattr__(self, "resources", checked_offer(self.resources))
        object.__setattr__(self, "labels", checked_labels(self.labels))
        if not self.resources or MEMORY in self.resources:
            object.__setattr__(self, "detects_memory", False)
        if self.hosts < 1:
            raise InvalidInput(f"node type {self.name}: hosts must be at least 1")
        if self.min_workers > self.max_workers:
            raise InvalidInput(
                f"node type {self.name}: min_workers ({self.min_workers}) is above "
                f"max_workers ({self.max_workers})"
            )
        if self.whole_replicas(self.min_workers) > self.max_workers:
            raise InvalidInput(
                f"node type {self.name}: no multiple of hosts ({self.hosts}) lies between "
                f"min_workers ({self.min_workers}) and max_workers ({self.max_workers})"
            )

    @cached_property
    def expected_resources(self) -> Mapping[str, int]:
        """What plans take a new node to offer: `resources`, and the memory that it will detect."""
        if not self.detects_memory:
            return self.resources
        memory = {MEMORY: self.detected_memory or UNKNOWN_MEMORY}
        return dict(sorted({**self.resources, **memory}.items()))

    def whole_replicas(self, nodes: int) -> int:
        """Round a number of nodes up to a multiple of `hosts`."""
        return -(-nodes // self.hosts) * self.hosts

    def to_proto(self) -> types_pb2.NodeType:
        return types_pb2.NodeType(**_values(self))

    @classmethod
    def from_proto(cls, node_type: types_pb2.NodeType) -> Self:
        return cls(**_proto_values(node_type))

    def same_machine(self, other: "NodeType") -> bool:
        """True if a node launched as this type is as good as one launched as the other."""
        keys = ("resources", "labels", "hosts", "node_config_json", "detects_memory")
        return all(getattr(self, key) == getattr(other, key) for key in keys)


@dataclass(frozen=True)
class QueueSpec:
    """A queue's guarantee, limit and weight. A zero in the limit forbids that resource."""

    name: str
    guaranteed: Mapping[str, int] = field(default_factory=dict)
    limit: Mapping[str, int] = field(default_factory=dict)
    weight: int = ONE

    def __post_init__(self) -> None:
        if not _QUEUE_NAME.fullmatch(self.name):
            raise InvalidInput(
                f"{self.name!r} cannot name a queue: use at most 63 letters, digits and '_.-', "
                "starting with a letter or a digit"
            )
        check_cap(self.guaranteed)
        check_cap(self.limit)
        guaranteed = {name: units for name, units in sorted(self.guaranteed.items()) if units}
        object.__setattr__(self, "guaranteed", guaranteed)
        object.__setattr__(self, "limit", dict(sorted(self.limit.items())))
        if self.weight <= 0:
            raise InvalidInput(f"queue {self.name}: weight must be above 0")
        for name, units in guaranteed.items():
            if units > self.limit.get(name, units):
                raise InvalidInput(f"queue {self.name}: more {name!r} is guaranteed than its limit")


@dataclass(frozen=True)
class ConsolidationSpec:
    """When Roost empties nodes, because their work would cost less elsewhere."""

    enabled: bool = True
    # The most nodes that are being emptied at once.
    max_nodes: int = 10
    # How long a node's work must have stayed the same. With None, its idle timeout decides.
    after_ms: int | None = None
    # The part of the emptied nodes' price that a move must save, where `ONE` is all of it.
    min_saving: int = ONE // 10

    def __post_init__(self) -> None:
        if self.max_nodes < 1:
            raise InvalidInput(
                "consolidation.max_nodes must be at least 1; `consolidation: false` turns it off"
            )
        if not 0 <= self.min_saving <= ONE:
            raise InvalidInput("consolidation.min_saving is a part of the price, from 0 to 1")


@dataclass(frozen=True)
class ClusterSpec:
    """A cluster's node types, caps, queues and provider. It checks itself when it is made."""

    name: str
    head_type: str
    node_types: tuple[NodeType, ...]
    max_workers: int = 2
    autoscaling: bool = True
    upscaling_speed: int = ONE
    idle_timeout_ms: int = 300_000
    launch_timeout_ms: int = 600_000
    provider: str = PROCESS_PROVIDER
    provider_config_json: str = ""
    dialect: str = Dialect.LAUNCHER
    queues: tuple[QueueSpec, ...] = ()
    # How long warned work has until it is stopped, and how long work runs before it may be warned.
    preemption_grace_ms: int = 10_000
    min_runtime_ms: int = 10_000
    consolidation: ConsolidationSpec = ConsolidationSpec()

    def __post_init__(self) -> None:
        if len({queue.name for queue in self.queues}) != len(self.queues):
            raise InvalidInput("two queues have the same name")
        if len(self.queues) > MAX_QUEUES:
            raise InvalidInput(f"a cluster has at most {MAX_QUEUES:,} queues")
        if len(self.types) != len(self.node_types):
            raise InvalidInput("two node types have the same name")
        if self.dialect not in list(Dialect):
            raise InvalidInput(f"{self.dialect!r} is no form of cluster file that this Roost knows")
        if self.head_type not in self.types:
            raise InvalidInput(
                f"head_node_type is {self.head_type!r}, which is not among the node types: "
                + ", ".join(self.types)
            )
        if (minimum := sum(bounds.minimum for bounds in self.bounds.values())) > self.max_workers:
            raise InvalidInput(
                f"the node types' min_workers add up to {minimum}, above the cluster's "
                f"max_workers ({self.max_workers})"
            )

    @cached_property
    def types(self) -> dict[str, NodeType]:
        return {node_type.name: node_type for node_type in self.node_types}

    @cached_property
    def queue_specs(self) -> dict[str, QueueSpec]:
        """The queues that take new jobs, by name. `default` is always among them."""
        return {queue.name: queue for queue in (QueueSpec(DEFAULT_QUEUE), *self.queues)}

    def queue(self, name: str) -> QueueSpec:
        """Return a queue. One that was removed has a weight of 1, and no guarantee or limit."""
        return self.queue_specs.get(name) or QueueSpec(name)

    @cached_property
    def is_priced(self) -> bool:
        """True if every node type that can launch has a price."""
        usable = (each for each in self.node_types if self.bounds[each.name].maximum)
        return all(node_type.price_micros is not None for node_type in usable)

    @property
    def is_launcher(self) -> bool:
        """True for the one form of file with a cluster-wide cap and workers of the head's type."""
        return self.dialect == Dialect.LAUNCHER

    @property
    def provider_settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.provider_config_json or "{}"))
        except (ValueError, TypeError):
            raise InvalidInput("the provider's settings are not a JSON object") from None

    @cached_property
    def ranges(self) -> dict[str, Bounds]:
        """The bounds of each type, after suspension, rounding to whole replicas, and clamping."""
        return {node_type.name: self._expand(node_type) for node_type in self.node_types}

    @cached_property
    def bounds(self) -> dict[str, Bounds]:
        """The bounds in force: `ranges`, or with autoscaling off just the initial workers."""
        if self.autoscaling:
            return self.ranges
        return {name: Bounds(*[each.initial] * 3) for name, each in self.ranges.items()}

    def _expand(self, node_type: NodeType) -> Bounds:
        if node_type.suspended:
            return Bounds(0, 0, 0)
        minimum = node_type.whole_replicas(node_type.min_workers)
        maximum = node_type.max_workers // node_type.hosts * node_type.hosts
        initial = min(max(node_type.whole_replicas(node_type.initial_workers), minimum), maximum)
        # A count that has saturated means "no limit", whatever the hosts.
        unlimited = node_type.max_workers == MAX_WORKERS
        return Bounds(minimum, MAX_WORKERS if unlimited else maximum, initial)

    def with_detected_memory(self, detected: Mapping[str, int]) -> Self:
        """Return this spec with the `detected_memory` of the named node types replaced."""
        node_types = tuple(
            replace(each, detected_memory=detected[each.name]) if each.name in detected else each
            for each in self.node_types
        )
        return replace(self, node_types=node_types)

    def idle_timeout_of(self, node_type: NodeType) -> int:
        """Return a type's idle timeout in milliseconds: its own, or else the cluster's."""
        own = node_type.idle_timeout_ms
        return self.idle_timeout_ms if own is None else own

    def to_proto(self) -> types_pb2.ClusterSpec:
        node_types = [node_type.to_proto() for node_type in self.node_types]
        queues = [_values(queue) for queue in self.queues]
        values = _values(self, node_types=node_types, queues=queues)
        values["consolidation"] = _values(self.consolidation)
        return types_pb2.ClusterSpec(**values)

    @classmethod
    def from_proto(cls, spec: types_pb2.ClusterSpec) -> Self:
        node_types = tuple(map(NodeType.from_proto, spec.node_types))
        queues = tuple(QueueSpec(**_proto_values(queue)) for queue in spec.queues)
        values = _proto_values(spec, node_types=node_types, queues=queues)
        if spec.HasField("consolidation"):
            values["consolidation"] = ConsolidationSpec(**_proto_values(spec.consolidation))
        return cls(**values)


def _values(
    record: NodeType | QueueSpec | ConsolidationSpec | ClusterSpec, **changes: object
) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in fields(record)} | changes


def _proto_values(message: Message, **changes: object) -> dict[str, Any]:
    return {
        f.name: getattr(message, f.name)
        for f in message.DESCRIPTOR.fields
        if not f.has_presence or message.HasField(f.name)
    } | changes


# The spec until a cluster file is applied: one head, and whatever joins by hand.
NO_FILE = ClusterSpec("local", "head", (NodeType("head"),), max_workers=0)
