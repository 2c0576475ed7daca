"""`python -m roost_raylet`: make this machine a node."""

import argparse
import json
from decimal import Decimal, InvalidOperation
from typing import Any

from roost.bus.home import LOOPBACK
from roost.bus.service import run_service
from roost.core.errors import InvalidInput
from roost.core.labels import checked_labels
from roost.core.quantities import CPU, GPU, MEMORY, to_units
from roost_raylet.detect import find_offer
from roost_raylet.service import Settings, serve

_AMOUNT_FLAGS = {CPU: "num-cpus", GPU: "num-gpus", MEMORY: "memory"}


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="roost raylet", description="Make this machine a node.")
    parser.add_argument("--head", action="store_true", help="store this address in ROOST_HOME")
    parser.add_argument("--address", metavar="HOST:PORT", help="join through the raylet there")
    parser.add_argument("--node-type", default="")
    parser.add_argument("--instance-id", default="", help="given by the autoscaler")
    parser.add_argument("--resources", metavar="JSON", default="{}")
    parser.add_argument("--labels", metavar="JSON", default="{}")
    parser.add_argument("--no-detect", action="store_true", help="offer only what is given")
    parser.add_argument("--num-cpus", metavar="N")
    parser.add_argument("--num-gpus", metavar="N")
    parser.add_argument("--memory", metavar="BYTES")
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", type=int, default=0)
    return parser.parse_args(words)


def overrides_from(arguments: argparse.Namespace) -> dict[str, int]:
    """In units. A zero stays, since it overrides what is detected."""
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


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        found = json.loads(text, parse_float=Decimal)
    except ValueError as error:
        raise InvalidInput(f"{flag} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise InvalidInput(f'{flag} must be a JSON object such as {{"name": ...}}, not {text}')
    return found


def main() -> None:
    arguments = parse_arguments()

    async def run() -> None:
        settings = Settings(
            head=arguments.head,
            node_type=arguments.node_type,
            instance_id=arguments.instance_id,
            labels=checked_labels(_json_object("--labels", arguments.labels)),
            offer=find_offer(overrides_from(arguments), detect=not arguments.no_detect),
            host=arguments.host,
            port=arguments.port,
            join_through=arguments.address,
        )
        await serve(settings)

    run_service("raylet", run)


if __name__ == "__main__":
    main()
