"""What a KubeRay manifest has no place for, and so comes from the autoscaler's environment."""

import os
import re
from typing import NamedTuple

from roost.config.quantity import NUMBER
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes.names import Json

IMAGE_VARIABLE = "ROOST_NODE_IMAGE"
OWNER_VARIABLE = "ROOST_NODE_OWNER"
_PATIENCE_VARIABLE = "ROOST_UNSCHEDULABLE_PATIENCE_S"
# The node autoscalers look for unschedulable pods every 10 s.
_DEFAULT_PATIENCE_S = 30.0
_OWNER = re.compile(
    r"(?P<apiVersion>(?:[a-z0-9.-]+/)?v\w+)/(?P<kind>[A-Z]\w*)/(?P<name>[^/]+)(?:/(?P<uid>[^/]+))?"
)
_LOOKED_UP_KINDS = ("ConfigMap", "Pod", "Secret", "Service", "ServiceAccount")


class Options(NamedTuple):
    image: str = ""
    pull_policy: str = ""
    pull_secrets: tuple[str, ...] = ()
    # A Secret that already has the invitation's files.
    secret: str = ""
    # An owner reference, whose uid may still have to be looked up.
    owner: Json | None = None
    patience_s: float = _DEFAULT_PATIENCE_S


def read_options() -> Options:
    return Options(
        image=_text(IMAGE_VARIABLE),
        pull_policy=_text("ROOST_NODE_IMAGE_PULL_POLICY"),
        pull_secrets=tuple(_text("ROOST_NODE_PULL_SECRETS").replace(",", " ").split()),
        secret=_text("ROOST_NODE_SECRET"),
        owner=_owner(_text(OWNER_VARIABLE)),
        patience_s=_patience_s(_text(_PATIENCE_VARIABLE)),
    )


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _owner(text: str) -> Json | None:
    if not text:
        return None
    match = _OWNER.fullmatch(text)
    if match and (match["uid"] or match["kind"] in _LOOKED_UP_KINDS):
        return match.groupdict()
    raise ProviderError(
        f"{OWNER_VARIABLE} is {text!r}: write API-VERSION/KIND/NAME/UID. The UID may be left out "
        f"for these kinds: {', '.join(_LOOKED_UP_KINDS)}"
    )


def _patience_s(text: str) -> float:
    if text and not (NUMBER.fullmatch(text) and float(text) >= 0):
        raise ProviderError(f"{_PATIENCE_VARIABLE} is {text!r}: write a number of seconds")
    return float(text or _DEFAULT_PATIENCE_S)
