"""The real autoscaler, with a provider whose instances are simulated raylets."""

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.state_dir.folder import StateDir
from roost.store.cluster_store import ClusterStore
from roost.system.service import run_service
from roost_autoscaler.providers.interface import Provider
from roost_autoscaler.service import Autoscaler

# The name of the Redis stream from which the fleet learns which raylets to start.
LAUNCHES = "simulated-launches"


class SimulatedProvider(Provider):
    """A provider that launches an instance by adding it to the LAUNCHES stream."""

    poll_s = 1.0

    def __init__(self, store, spec):
        super().__init__(None, spec)
        self._store, self._instances = store, {}

    async def instances(self):
        return dict(self._instances)

    async def launch(self, launch):
        if launch.instance_id not in self._instances:
            self._instances[launch.instance_id] = Sighting(Presence.UP)
            entry = launch.instance_id, launch.node_type.name
            await self._store.redis.command("XADD", self._store.key(LAUNCHES), "*", *entry)

    async def terminate(self, instance_id):
        self._instances.pop(instance_id, None)


async def serve():
    store = await ClusterStore.of_state_dir(StateDir.current())
    await Autoscaler(store, lambda spec: SimulatedProvider(store, spec)).run()


if __name__ == "__main__":
    run_service("autoscaler", serve)
