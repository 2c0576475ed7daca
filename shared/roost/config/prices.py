"""A prices file: the price of an hour, by node type or by instance type."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from roost.config.documents import parse_document
from roost.config.findings import Finding
from roost.config.keys import warning
from roost.config.launcher.cluster import read_price
from roost.config.machines import instance_type, is_instance_type
from roost.config.value import YamlValue
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.spelling import closest


class Prices(NamedTuple):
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
        """A node type's own name comes first, then its instance type, then the cluster file."""

        def priced(node_type: NodeType) -> NodeType:
            prices = (self.micros[name] for name in _names(node_type) if name in self.micros)
            return replace(node_type, price_micros=next(prices, node_type.price_micros))

        return replace(spec, node_types=tuple(map(priced, spec.node_types)))

    def warnings(self, specs: Sequence[ClusterSpec]) -> Iterator[Finding]:
        """One list may serve many clusters, so an instance type that none uses is no mistake."""
        used = {name for spec in specs for each in spec.node_types for name in _names(each)}
        unpriced = sorted(used - self.micros.keys())
        for name, value in self.document.entries().items():
            if name not in used and not is_instance_type(name):
                meant = closest(name, unpriced)
                fix = f"Rename it to {meant}." if meant else "Remove it."
                yield warning(value, f"{name} is neither a node type nor an instance type", fix)


def _names(node_type: NodeType) -> list[str]:
    machine = instance_type(json.loads(node_type.node_config_json or "{}"))
    return [node_type.name, *filter(None, [machine])]
