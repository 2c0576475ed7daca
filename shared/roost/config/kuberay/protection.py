"""Reads the TLS and the network policy that a manifest asks for, and refuses to run without them.

The reader stores what is asked in the spec. `roost up`, `roost apply`, the chart's check and the
Kubernetes provider each call `require_protection`, with what they know the cluster to have.
"""

from collections.abc import Iterator, Sequence

from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import unused_keys
from roost.config.kuberay.groups import NodeGroup
from roost.config.value import YamlValue
from roost.core.model.errors import InvalidInput
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.spec import ClusterSpec

_TLS, _NETWORK_POLICY = "needs_tls", "needs_network_policy"
_TLS_VARIABLE = "RAY_USE_TLS"
_ON = ("1", "true", "yes", "on")
_MODES = ("DenyAll", "DenyAllIngress", "DenyAllEgress")


def protection_settings(section: YamlValue, groups: Sequence[NodeGroup]) -> dict[str, bool]:
    """Return the provider's settings that record what a RayClusterSpec asks for."""
    # An empty mapping asks for the default mode, which is DenyAll.
    asked = {_TLS: _tls_switch(section, groups), _NETWORK_POLICY: section.has("networkPolicy")}
    return {key: True for key, value in asked.items() if value}


def protection_findings(section: YamlValue, groups: Sequence[NodeGroup]) -> Iterator[Finding]:
    """Yield findings about how Roost's protection differs from KubeRay's."""
    if switch := _tls_switch(section, groups):
        yield warning(
            switch,
            "Roost uses its own TLS in place of Ray's: it has other certificates, and clients "
            "prove themselves by the token",
            "To use your certificates, give its Helm chart an existingSecret, or set the "
            "ROOST_TLS variables.",
        )
    if not (policy := section["networkPolicy"]).given:
        return
    yield warning(
        policy,
        f"Roost applies {policy.name} only by its Helm chart, so `roost up` and `roost apply` "
        "refuse this file",
        "Install it with the chart, and see that any rule for the head names Roost's ports.",
    )
    yield from unused_keys(policy, ("mode", "head", "worker", "workerGroups"), {})
    if (mode := policy["mode"].text(_MODES[0])) not in _MODES:
        message = f"{policy['mode'].name} is {mode!r}, which Kubernetes would refuse"
        yield error_finding(policy["mode"], message, f"Write one of {', '.join(_MODES)}.")


def needs_tls(spec: ClusterSpec) -> bool:
    return _asks(spec, _TLS)


def require_protection(spec: ClusterSpec, *, tls: bool, network_policy: bool) -> None:
    """Raise `InvalidInput` if the spec asks for a protection that the cluster lacks."""
    if _asks(spec, _NETWORK_POLICY) and not network_policy:
        raise InvalidInput(
            "the manifest has a networkPolicy, which only Roost's Helm chart applies: use "
            "`helm upgrade --install`, or remove the key and apply NetworkPolicies of your own"
        )
    if needs_tls(spec) and not tls:
        raise InvalidInput(
            "the manifest asks for TLS, and this cluster has none: start a new one with TLS (in "
            f"the Helm chart, tls.enabled), or remove tlsOptions and {_TLS_VARIABLE}"
        )


def _asks(spec: ClusterSpec, setting: str) -> bool:
    return spec.provider == KUBERNETES_PROVIDER and bool(spec.provider_settings.get(setting))


def _tls_switch(section: YamlValue, groups: Sequence[NodeGroup]) -> YamlValue | None:
    """Return the first value that turns Ray's TLS on, if one does."""
    variables = (group.pod.ray.variable(_TLS_VARIABLE) for group in groups)
    switches = (section["tlsOptions"]["enabled"], *variables)
    return next((switch for switch in switches if switch.text().lower() in _ON), None)
