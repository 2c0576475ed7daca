"""Reads the provider's options that a KubeRay manifest cannot express, from the environment."""

import os
import re
from typing import NamedTuple

from roost.config.launcher.setup import DEFAULT_GIVE_UP_S, MIN_GIVE_UP_S
from roost.config.quantity import NUMBER
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes.names import Json

IMAGE_VARIABLE = "ROOST_NODE_IMAGE"
OWNER_VARIABLE = "ROOST_NODE_OWNER"
_GIVE_UP_VARIABLE = "ROOST_NODE_GIVE_UP_AFTER_S"
_TIMEOUT_VARIABLE = "ROOST_UNSCHEDULABLE_PATIENCE_S"
# The default gives node autoscalers, which look for unschedulable pods every 10 s, time to react.
_UNSCHEDULABLE_TIMEOUT_S = 30.0
_OWNER = re.compile(
    r"(?P<apiVersion>(?:[a-z0-9.-]+/)?v\w+)/(?P<kind>[A-Z]\w*)/(?P<name>[^/]+)(?:/(?P<uid>[^/]+))?"
)
_LOOKED_UP_KINDS = ("ConfigMap", "Pod", "Secret", "Service", "ServiceAccount")


class Options(NamedTuple):
    """The Kubernetes provider's options. An empty image or pull policy leaves the template's."""

    image: str = ""
    pull_policy: str = ""
    pull_secrets: tuple[str, ...] = ()
    # The name of a Secret that already has the join config's files. If empty, Roost makes one.
    secret: str = ""
    # The Kubernetes owner reference for every object. Its uid may still have to be looked up.
    owner: Json | None = None
    # True if NetworkPolicies for the manifest's networkPolicy are in place.
    network_policy: bool = False
    # How long a pod may stay unschedulable, with no node on its way, before its launch fails.
    unschedulable_timeout_s: float = _UNSCHEDULABLE_TIMEOUT_S
    # How long a pod keeps running after it has lost its cluster.
    give_up_after_s: int = DEFAULT_GIVE_UP_S


def read_options() -> Options:
    return Options(
        image=_text(IMAGE_VARIABLE),
        pull_policy=_text("ROOST_NODE_IMAGE_PULL_POLICY"),
        pull_secrets=tuple(_text("ROOST_NODE_PULL_SECRETS").replace(",", " ").split()),
        secret=_text("ROOST_NODE_SECRET"),
        owner=_owner(_text(OWNER_VARIABLE)),
        network_policy=_text("ROOST_NODE_NETWORK_POLICY") == "applied",
        unschedulable_timeout_s=_timeout_s(_text(_TIMEOUT_VARIABLE)),
        give_up_after_s=_give_up_after_s(_text(_GIVE_UP_VARIABLE)),
    )


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _owner(text: str) -> Json | None:
    """Parse API-VERSION/KIND/NAME[/UID] into an owner reference."""
    if not text:
        return None
    match = _OWNER.fullmatch(text)
    if match and (match["uid"] or match["kind"] in _LOOKED_UP_KINDS):
        return match.groupdict()
    raise ProviderError(
        f"{OWNER_VARIABLE} is {text!r}: write API-VERSION/KIND/NAME/UID. The UID may be left out "
        f"for these kinds: {', '.join(_LOOKED_UP_KINDS)}"
    )


def _give_up_after_s(text: str) -> int:
    if text and not (re.fullmatch("[0-9]{1,9}", text) and int(text) >= MIN_GIVE_UP_S):
        fix = f"write a whole number of seconds, from {MIN_GIVE_UP_S} to 999999999"
        raise ProviderError(f"{_GIVE_UP_VARIABLE} is {text!r}: {fix}")
    return int(text or DEFAULT_GIVE_UP_S)


def _timeout_s(text: str) -> float:
    if text and not (NUMBER.fullmatch(text) and float(text) >= 0):
        raise ProviderError(f"{_TIMEOUT_VARIABLE} is {text!r}: write a number of seconds")
    return float(text or _UNSCHEDULABLE_TIMEOUT_S)
