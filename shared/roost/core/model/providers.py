"""The providers that Roost launches nodes on, and what code outside them must know of each."""

from typing import NamedTuple

PROCESS_PROVIDER = "process"
DOCKER_PROVIDER = "docker"
KUBERNETES_PROVIDER = "kubernetes"
AWS_PROVIDER = "aws"
GCP_PROVIDER = "gcp"


class ProviderTraits(NamedTuple):
    """The facts about one provider that other code depends on."""

    # The extra of the `roost` package that installs the provider's library.
    extra: str = ""
    # True if its instances are other machines, which cost money and cannot reach this loopback.
    remote: bool = False
    # The settings that say where its instances are. Changing one would lose track of them.
    locating: tuple[str, ...] = ()
    # True if its minimum may be a gang, of which no node starts until all have been launched.
    gangs: bool = False
    # True if it runs a launcher file's set-up commands on its instances.
    sets_up_machines: bool = False


PROVIDERS = {
    PROCESS_PROVIDER: ProviderTraits(),
    DOCKER_PROVIDER: ProviderTraits("docker"),
    KUBERNETES_PROVIDER: ProviderTraits(
        "kubernetes", remote=True, locating=("namespace",), gangs=True
    ),
    AWS_PROVIDER: ProviderTraits("aws", remote=True, locating=("region",), sets_up_machines=True),
    GCP_PROVIDER: ProviderTraits(
        "gcp", remote=True, locating=("project_id",), sets_up_machines=True
    ),
}


def cannot_launch(provider: str) -> str:
    """Return the message for a cluster file that names a provider which Roost lacks."""
    return (
        f"Roost cannot launch nodes on provider {provider}, only on {', '.join(PROVIDERS)}. "
        "Add --local to `roost up` to rehearse the nodes on this machine. Machines of your own "
        "can then join by hand with `roost raylet --address HEAD`"
    )
