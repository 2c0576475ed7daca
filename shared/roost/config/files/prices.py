"""Reads a prices file, which gives the price of an hour by node type or by instance type."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from roost.config.documents import parse_document
from roost.config.findings import Finding, warning
from roost.config.launcher.cluster import read_price
from roost.config.machines import instance_type, is_instance_type
from roost.config.value import YamlValue
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.spelling import closest


class Prices(NamedTuple):
    """A parsed prices file. `micros` maps each name to its price in millionths."""

    document: YamlValue
    micros: dict[str, int]

    @classmethod
    def read(cls, content: bytes, source: str) -> Self:
        document = parse_document(
            content, source, "prices", "write lines such as `m5.large: 0.096`"
        )
        amounts = document.amounts()
        return cls(document, {name: read_price(value) or 0 for name, value in amounts.items()})

    def applied_to(self, spec: ClusterSpec) -> ClusterSpec:
        """Return the spec with these prices.

        A price for a node type's own name wins over one for its instance type, and either wins over
        the price in the cluster file.
        """

        def priced(node_type: NodeType) -> NodeType:
            for name in _names(node_type):
                if name in self.micros:
                    return replace(node_type, price_micros=self.micros[name])
            return node_type

        return replace(spec, node_types=tuple(map(priced, spec.node_types)))

    def warnings(self, specs: Sequence[ClusterSpec]) -> Iterator[Finding]:
        """Yield a warning for each name that is neither a node type nor an instance type.

        One file may serve many clusters, so an instance type that none of them uses is accepted.
        """
        used: set[str] = set()
        for spec in specs:
            for node_type in spec.node_types:
                used.update(_names(node_type))
        unpriced = sorted(used - self.micros.keys())
        for name, value in self.document.entries().items():
            if name not in used and not is_instance_type(name):
                meant = closest(name, unpriced)
                fix = f"Rename it to {meant}." if meant else "Remove it."
                yield warning(value, f"{name} is neither a node type nor an instance type", fix)


def _names(node_type: NodeType) -> list[str]:
    """Return the names under which a node type may be priced, in order of precedence."""
    machine = instance_type(json.loads(node_type.node_config_json or "{}"))
    return [node_type.name, machine] if machine else [node_type.name]
