"""The raylet's entry point: reads its flags and environment variables, and runs it with them."""

import argparse
import json
import os
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from roost.config.quantity import NUMBER, parse_quantity
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import checked_labels
from roost.core.model.quantities import CPU, GPU, MEMORY, OBJECT_STORE_MEMORY, ONE, to_units
from roost.protocol.blob_files import SPILL_VARIABLE
from roost.state_dir.folder import LOOPBACK
from roost.system.service import run_service
from roost_raylet.machine.detect import (
    DetectedResources,
    detect_resources,
    memory_bytes,
    rounded_memory_bytes,
)
from roost_raylet.service import RayletSettings, serve

_AMOUNT_FLAGS = {CPU: "num-cpus", GPU: "num-gpus", MEMORY: "memory"}
_VARIABLES = {
    "object-store-memory": "ROOST_OBJECT_STORE_MEMORY",
    "spill-dir": SPILL_VARIABLE,
    "preemption-grace": "ROOST_PREEMPTION_GRACE",
}
_STORE_SHARE_OF_MEMORY = 0.3
# Kubernetes kills a pod 30 s after SIGTERM.
_DEFAULT_GRACE_S = 25.0
_MAX_GRACE_S = 86_400


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="roost raylet", description="Make this machine a node.")
    parser.add_argument("--head", action="store_true", help="store this address in ROOST_HOME")
    parser.add_argument("--address", metavar="HOST:PORT", help="join through the raylet there")
    parser.add_argument("--node-type", default="")
    parser.add_argument("--instance-id", default="", help="given by the autoscaler")
    parser.add_argument("--give-up-after", type=int, default=0, help="given by the autoscaler")
    parser.add_argument("--resources", metavar="JSON", default="{}")
    parser.add_argument("--labels", metavar="JSON", default="{}")
    parser.add_argument("--no-detect", action="store_true", help="offer only what is given")
    parser.add_argument("--detect-memory", action="store_true", help="for a type that states none")
    parser.add_argument("--num-cpus", metavar="N")
    parser.add_argument("--num-gpus", metavar="N")
    parser.add_argument("--memory", metavar="BYTES")
    parser.add_argument("--object-store-memory", metavar="SIZE", help="the rest goes to disk")
    parser.add_argument("--spill-dir", metavar="FOLDER")
    parser.add_argument("--preemption-grace", metavar="SECONDS", help="to leave in, on SIGTERM")
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", type=int, default=0)
    return parser.parse_args(words)


def overrides_from(arguments: argparse.Namespace) -> dict[str, int]:
    """Return the resources given by flags, in units. A zero stays, to override detection."""
    given = _json_object("--resources", arguments.resources)
    overrides = {name: to_units(amount, f"--resources: {name}") for name, amount in given.items()}
    for name, flag in _AMOUNT_FLAGS.items():
        if (text := getattr(arguments, flag.replace("-", "_"))) is None:
            continue
        if name in overrides:
            raise InvalidInput(f"{name} is given twice, by --{flag} and in --resources")
        try:
            overrides[name] = to_units(Decimal(text), f"--{flag}")
        except InvalidOperation:
            raise InvalidInput(f"--{flag} must be a number, not {text!r}") from None
    return overrides


def store_cap_bytes(arguments: argparse.Namespace, offer: DetectedResources) -> int:
    """Return how much memory the object store may use: as set, or a share of the node's."""
    text, source = _setting(arguments, "object-store-memory")
    if text:
        return to_units(parse_quantity(text, source), source) // ONE
    if declared := offer.resources.get(OBJECT_STORE_MEMORY):
        return declared // ONE
    # A rehearsed node may declare more than its machine has.
    real_bytes = memory_bytes(Path("/"))
    node_bytes = min(offer.resources.get(MEMORY, 0) // ONE or real_bytes, real_bytes)
    return int(node_bytes * _STORE_SHARE_OF_MEMORY)


def preemption_grace_s(arguments: argparse.Namespace) -> float:
    """Return how long a worker node has to leave after SIGTERM."""
    text, source = _setting(arguments, "preemption-grace")
    if text and not (NUMBER.fullmatch(text) and 0 <= float(text) <= _MAX_GRACE_S):
        raise InvalidInput(f"{source} must be seconds from 0 to {_MAX_GRACE_S:,}, not {text!r}")
    return float(text) if text else _DEFAULT_GRACE_S


def _setting(arguments: argparse.Namespace, flag: str) -> tuple[str, str]:
    """Return a setting's text, empty if it is not set, and the flag or variable that gave it."""
    if text := getattr(arguments, flag.replace("-", "_")):
        return text, f"--{flag}"
    return os.environ.get(_VARIABLES[flag], "").strip(), _VARIABLES[flag]


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        found = json.loads(text, parse_float=Decimal)
    except ValueError as error:
        raise InvalidInput(f"{flag} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise InvalidInput(f'{flag} must be a JSON object such as {{"name": ...}}, not {text}')
    return found


def main() -> None:
    """Run a raylet with the settings that the command line gives."""
    arguments = parse_arguments()

    async def run() -> None:
        detected = {MEMORY: rounded_memory_bytes() * ONE} if arguments.detect_memory else {}
        offer = detect_resources(
            detected | overrides_from(arguments), detect=not arguments.no_detect
        )
        spill_dir, _ = _setting(arguments, "spill-dir")
        settings = RayletSettings(
            head=arguments.head,
            node_type=arguments.node_type,
            instance_id=arguments.instance_id,
            labels=checked_labels(_json_object("--labels", arguments.labels)),
            offer=offer,
            host=arguments.host,
            port=arguments.port,
            join_through=arguments.address,
            store_cap_bytes=store_cap_bytes(arguments, offer),
            spill_dir=Path(spill_dir).expanduser() if spill_dir else None,
            preemption_grace_s=preemption_grace_s(arguments),
            give_up_after_s=arguments.give_up_after,
        )
        await serve(settings)

    run_service("raylet", run)
