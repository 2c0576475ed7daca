"""Checks the arguments of `init` that describe the one node of a cluster that it starts."""

import json
import os
from typing import Any

from roost.core.model.labels import checked_labels
from roost.core.model.quantities import (
    CPU,
    GPU,
    MEMORY,
    ONE,
    checked_offer,
    to_amounts,
    to_numbers,
    to_units,
)
from roost.sdk.api import options
from roost.state_dir.folder import LOOPBACK


class HeadOptions:
    """The checked node arguments of `init`. `flags` is for that node's raylet.

    The folders that the arguments name are created here.
    """

    def __init__(
        self,
        num_cpus: Any,
        num_gpus: Any,
        resources: Any,
        labels: Any,
        object_store_memory: Any,
        object_spilling_directory: Any,
        memory: Any,
        node_ip_address: Any,
        temp_dir: Any,
    ) -> None:
        amounts = {"num_cpus": num_cpus, "num_gpus": num_gpus, "resources": resources or None}
        options.merged({}, amounts | {"memory": memory}, options.TASK)
        if node_ip_address not in (None, LOOPBACK, "localhost"):
            raise NotImplementedError(f"Roost supports only {LOOPBACK} as _node_ip_address")
        others = {
            "labels": labels or None,
            "object_store_memory": object_store_memory,
            "object_spilling_directory": object_spilling_directory,
            "_memory": memory,
        }
        # The names of the given arguments that make no sense for a cluster that runs already.
        self.given = [name for name, value in (amounts | others).items() if value is not None]
        # The raylet's TMPDIR, which holds its socket.
        self.temp_dir = None if temp_dir is None else _folder("_temp_dir", temp_dir)
        self.flags = _offer_flags({CPU: num_cpus, GPU: num_gpus, MEMORY: memory}, resources or {})
        if labels:
            options.TASK["label_selector"]("labels", labels)
            self.flags.append(f"--labels={json.dumps(checked_labels(labels))}")
        if object_store_memory is not None:
            options.TASK["memory"]("object_store_memory", object_store_memory)
            size_bytes = to_units(object_store_memory, "object_store_memory") // ONE
            self.flags.append(f"--object-store-memory={size_bytes}")
        if object_spilling_directory is not None:
            folder = _folder("object_spilling_directory", object_spilling_directory)
            self.flags.append(f"--spill-dir={folder}")


def _offer_flags(standard: dict[str, Any], resources: dict[str, Any]) -> list[str]:
    """Return the raylet's flag for the resources that the user stated, if there are any."""
    offer = {name: amount for name, amount in standard.items() if amount is not None} | resources
    # A stated zero is kept, as it overrides what the raylet would detect.
    numbers = dict.fromkeys(offer, 0.0) | to_numbers(checked_offer(to_amounts(offer)).items())
    return [f"--resources={json.dumps(numbers)}"] if numbers else []


def _folder(name: str, path: Any) -> str:
    """Create the folder that the argument `name` gives, and return its absolute path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {path!r}")
    folder = os.path.abspath(os.path.expanduser(path))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{name}: cannot make the folder {folder}: {error.strerror}") from None
    return folder
