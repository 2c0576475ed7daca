"""Tests that the chart's Role gives the provider all that it needs, and nothing more."""

# ruff: noqa: F811
import copy

import pytest

from roost.core.autoscale.reconcile import Presence
from roost_autoscaler.providers.interface import ProviderError
from tests.infra.kubernetes.api import RBAC
from tests.infra.kubernetes.pods import unplaced
from tests.infra.kubernetes.providers import launch, provider_of, seen  # noqa: F401
from tests.infra.kubernetes.release import NAME, Helm
from tests.support.manifests import manifest
from tests.support.waiting import wait_until

ACCOUNT = f"{NAME}-autoscaler"
GANG = manifest(unplaced("w"), metadata={"labels": {"volcano.sh/queue-name": "team"}})
VOLCANO = "scheduling.volcano.sh"


@pytest.fixture
def rules(api, tmp_path, monkeypatch):
    """Install the chart's account, and return its Role's rules.

    This process also gets the settings of the autoscaler's pod.
    """
    objects = Helm(tmp_path).render(GANG, namespace=api.namespace)
    for kind in ("ServiceAccount", "Role", "RoleBinding"):
        api.create(objects[kind, ACCOUNT])
    api.create(objects["ConfigMap", f"{NAME}-cluster"])
    (container,) = objects["Deployment", ACCOUNT]["spec"]["template"]["spec"]["containers"]
    for variable in container["env"]:
        if variable["name"].startswith("ROOST_NODE_"):
            monkeypatch.setenv(variable["name"], variable["value"])
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    wait_until(lambda: api.allows(ACCOUNT, "list", "pods"))
    return objects["Role", ACCOUNT]["rules"]


async def live_a_life(provider):
    await provider.check()
    await launch(provider)
    await provider.instances()
    await provider.terminate("w-1")
    await provider.release()


async def test_the_provider_needs_every_verb_and_no_other(api, rules, provider_of, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig_of(ACCOUNT)))
    await live_a_life(provider_of(GANG))
    assert not api.list("Pod") + api.list("PodGroup")

    for number, rule in enumerate(rules):
        (resource,) = rule["resources"]
        # The next test covers events, as the provider carries on without them.
        for verb in rule["verbs"] if resource != "events" else ():
            fewer = copy.deepcopy(rules)
            fewer[number]["verbs"].remove(verb)
            account = api.add_account(f"no-{verb}-{resource}", [r for r in fewer if r["verbs"]])
            monkeypatch.setenv("KUBECONFIG", str(account))
            with pytest.raises(ProviderError, match=f'cannot {verb} resource "{resource}"'):
                await live_a_life(provider_of(GANG))
            for kind in ("Pod", "PodGroup"):
                api.delete(kind)


async def test_the_account_reads_the_events_that_explain_a_wait(
    api, rules, provider_of, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig_of(ACCOUNT)))
    provider = provider_of(GANG)
    api.bind(name := await launch(provider), api.lost_node)
    pod = {"kind": "Pod", "namespace": api.namespace, "name": name}
    pod["uid"] = api.get("Pod", name)["metadata"]["uid"]
    event = {"type": "Warning", "reason": "FailedMount", "message": "no such claim"}
    api.create({"kind": "Event", "metadata": {"name": "e"}, "involvedObject": pod} | event)
    await seen(provider, Presence.UP, "no such claim")


def test_the_account_may_do_nothing_else(api, rules):
    denied = [
        ("get", "secrets", "", NAME),
        ("list", "secrets"),
        ("create", "pods/exec"),
        ("patch", "pods"),
        ("update", "configmaps", "", f"{NAME}-cluster"),
        ("get", "configmaps", "", "another"),
        ("create", "serviceaccounts/token"),
        ("create", "rolebindings", RBAC),
        ("patch", "deployments", "apps"),
        ("create", "podgroups", VOLCANO, "ray-another-pg"),
        ("delete", "podgroups", VOLCANO, "ray-another-pg"),
        ("list", "pods", "", "", "default"),
        ("list", "nodes", "", "", ""),
    ]
    assert [asked for asked in denied if api.allows(ACCOUNT, *asked)] == []
