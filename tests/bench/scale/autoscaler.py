"""The real autoscaler, with a provider whose instances are simulated raylets."""

from roost.bus.home import Home
from roost.bus.service import run_service
from roost.bus.streams import Bus
from roost.core.scaling.reconcile import Presence, Sighting
from roost_autoscaler.providers.interface import Provider
from roost_autoscaler.service import Autoscaler

# A stream, from which the fleet learns what to start.
LAUNCHES = "simulated-launches"


class SimulatedProvider(Provider):
    poll_s = 1.0

    def __init__(self, bus, spec):
        super().__init__(None, spec)
        self._bus, self._instances = bus, {}

    async def instances(self):
        return dict(self._instances)

    async def launch(self, launch):
        if launch.instance_id not in self._instances:
            self._instances[launch.instance_id] = Sighting(Presence.UP)
            entry = launch.instance_id, launch.node_type.name
            await self._bus.redis.command("XADD", self._bus.key(LAUNCHES), "*", *entry)

    async def terminate(self, instance_id):
        self._instances.pop(instance_id, None)


async def serve():
    bus = await Bus.of_home(Home.current())
    await Autoscaler(bus, lambda spec: SimulatedProvider(bus, spec)).run()


if __name__ == "__main__":
    run_service("autoscaler", serve)
