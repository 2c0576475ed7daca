"""Names a node's accelerators, and gives the variables that confine a process to some of them.

The variables are the ones that Ray sets, and that each maker's runtime reads.
"""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from roost.core.model.quantities import GPU

_TPU, _FURIOSA = "TPU", "FURIOSA"
VISIBLE_VARIABLES = {
    GPU: "CUDA_VISIBLE_DEVICES",
    _TPU: "TPU_VISIBLE_CHIPS",
    "neuron_cores": "NEURON_RT_VISIBLE_CORES",
    "NPU": "ASCEND_RT_VISIBLE_DEVICES",
    "HPU": "HABANA_VISIBLE_MODULES",
    "RBLN": "RBLN_DEVICES",
    _FURIOSA: "FURIOSA_DEVICES",
    "TTNPU": "TT_VISIBLE_DEVICES",
    "MBLT": "QBRUNTIME_VISIBLE_DEVICES",
}
_FURIOSA_PREFIX = "npu:"
# A process on part of a TPU host must be told how its chips are laid out, by their number.
_TPU_LAYOUTS = {1: "1,1,1", 2: "1,2,1"}
_GPU_ID = re.compile(r"\d+$|GPU-|MIG-")
_RANGE = re.compile(r"(\d{1,4})-(\d{1,4})")


@dataclass(frozen=True)
class NodeDevices:
    """The accelerators that a node offers, by resource."""

    counts: Mapping[str, int] = field(default_factory=dict)
    # The id of each device by its index here, for a resource of which this raylet was given some.
    ids: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def id_of(self, resource: str, index: int) -> int | str:
        ids = self.ids.get(resource)
        return ids[index] if ids else index

    def offered_ids(self, resource: str) -> list[str]:
        return [str(self.id_of(resource, index)) for index in range(self.counts.get(resource, 0))]

    def variables(self, assigned: Mapping[str, Sequence[int | str]]) -> dict[str, str]:
        """Return the variables that limit a process to these ids.

        As in Ray, work that asks for none of a kind inherits the raylet's own value.
        """
        variables = {}
        for resource, ids in assigned.items():
            # A whole host keeps its own layout, which may span the hosts of a slice.
            if resource == _TPU and len(ids) == self.counts.get(_TPU):
                continue
            prefix = _FURIOSA_PREFIX if resource == _FURIOSA else ""
            variables[VISIBLE_VARIABLES[resource]] = ",".join(f"{prefix}{each}" for each in ids)
            if resource == _TPU and (layout := _TPU_LAYOUTS.get(len(ids))):
                variables |= {"TPU_CHIPS_PER_HOST_BOUNDS": layout, "TPU_HOST_BOUNDS": "1,1,1"}
        return variables


def visible_ids(resource: str) -> list[str] | None:
    """Return the devices that this process's own variable allows, or None if that is not set."""
    if (text := os.environ.get(VISIBLE_VARIABLES[resource])) is None:
        return None
    entries = [entry.strip() for entry in text.split(",")]
    if resource == GPU:
        # CUDA reads up to the first malformed entry.
        return list(itertools.takewhile(_GPU_ID.match, entries))
    ids: list[str] = []
    for entry in filter(None, entries):
        if span := _RANGE.fullmatch(entry):
            ids += map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            ids.append(entry.removeprefix(_FURIOSA_PREFIX))

    return None if ids == ["all"] else ids
