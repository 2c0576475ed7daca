"""The providers that Roost launches on, and what the rest of it must know of each."""

from typing import NamedTuple

PROCESS_PROVIDER = "process"
DOCKER_PROVIDER = "docker"
KUBERNETES_PROVIDER = "kubernetes"
AWS_PROVIDER = "aws"


class ProviderTraits(NamedTuple):
    # Of the `roost` package, which installs the provider's library.
    extra: str = ""
    # Its instances are other machines: they cost money, and cannot reach this one's loopback.
    remote: bool = False
    # Its settings that say where the instances are. To change one would be to lose them.
    locating: tuple[str, ...] = ()
    # Its minimum may be a gang, of which none starts until all have been launched.
    gangs: bool = False


PROVIDERS = {
    PROCESS_PROVIDER: ProviderTraits(),
    DOCKER_PROVIDER: ProviderTraits("docker"),
    KUBERNETES_PROVIDER: ProviderTraits(
        "kubernetes", remote=True, locating=("namespace",), gangs=True
    ),
    AWS_PROVIDER: ProviderTraits("aws", remote=True, locating=("region",)),
}


def cannot_launch(provider: str) -> str:
    return (
        f"Roost cannot launch nodes on provider {provider}, only on {', '.join(PROVIDERS)}. "
        "Add --local to `roost up` to rehearse the nodes on this machine. Machines of your own "
        "can then join by hand with `roost raylet --address HEAD`"
    )
