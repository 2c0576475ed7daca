"""What one seed tends to do: which steps its programs take, and which faults strike them.

An even mix seldom builds the long chains that a rare race needs. So each seed has a theme, and
skews the weights further at random.
"""

from roost.internal.types_pb2 import Preference
from tests.raylet_simulator.process import Size

# The weight of each method of `Program`, and then of `Faults`.
_STEPS = {
    "task": 10,
    "put": 2,
    "drop": 4,
    "create_actor": 1,
    "call_actor": 6,
    "cancel": 1.5,
    "why": 2,
    "sleep": 2,
    "generate_dynamic": 1,
}
_STEPS_THAT_WAIT = {
    "get": 5,
    "wait": 3,
    "generate": 2,
    "read_stream": 2,
    "kill_actor": 1,
    "use_group": 0.5,
}
_FAULTS = {
    "crash_node": 5,
    "crash_head": 1,
    "declare_live_node_dead": 1.5,
    "drain": 2,
    "drain_and_call_off": 0.5,
    "drain_by_deadline": 1.5,
    "preempt": 2,
    "kill_worker": 3,
    "kill_driver": 0.5,
    "drop_link": 1,
    "lose_link_for_long": 0.1,
    "remove_file": 1,
    "pause_raylet": 1,
    "reset_connections": 2,
    "partition": 2,
    "isolate": 1,
    "long_partition": 0.1,
    "gcs_failover": 1,
}
_DEPARTURES = ("drain", "drain_and_call_off", "drain_by_deadline", "preempt")
_LARGE_RATE = 0.04
# In the seeds with this remainder, divided by 7, tasks and actors are preemptible.
_WITH_PREEMPTION = 3
# By theme: the factors on those weights. Seeds take the themes in turn.
THEMES = {
    "mixed": {},
    "lineage": {"task": 2, "drop": 2, "wait": 3, "get": 0.3, "crash_node": 6, "remove_file": 2},
    "handover": {"put": 4, "get": 2, "crash_head": 2} | dict.fromkeys(_DEPARTURES, 4),
    "actors": {"call_actor": 3, "kill_actor": 2, "kill_worker": 3},
    "generators": {"generate": 5, "generate_dynamic": 3, "read_stream": 3, "kill_worker": 3},
    "links": {"use_group": 10, "drop_link": 20, "lose_link_for_long": 5, "reset_connections": 4},
}


class Style:
    """The weights and rates of one seed."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._world = world = cluster.world
        self.theme = list(THEMES)[world.seed % len(THEMES)]
        self.is_preemptible = world.seed % 7 == _WITH_PREEMPTION
        # A few seeds have this many times the work and the faults.
        self.scale = 3 if world.chance(_LARGE_RATE) else 1
        self.steps = self._skewed(_STEPS | _STEPS_THAT_WAIT)
        self.steps_without_waits = self._skewed(_STEPS)
        self.faults = self._skewed(_FAULTS)
        self.retries = world.pick((0, 1, 3, -1), (3, -1), (-1,), (0, 1))
        self.input_rate = self._rate("lineage", 0.2, 0.6, 0.9)
        self.nesting_rate = self._rate("handover", 0, 0.3, 0.3, 0.8)
        self.raise_rate = world.pick(0, 0, 0.2)
        self.crash_rate = self._rate("generators", 0, 0, 0, 0.3)
        self.remote_rate = self._rate("links", 0, 0, 0, 0, 0, 1)
        self._blob_rate = self._rate("lineage", 0.1, 0.5, 0.9)
        self._placing_rate = self._rate("handover", 0, 0.4, 0.9)
        self._programs_left = self._rate("handover", 0, 1, 2, 3, 5) * self.scale
        self._actors_left = self._rate("actors", 0, 0, 1, 2)

    def size(self):
        if self._world.chance(self._blob_rate):
            return Size.BLOB
        return self._world.pick(Size.TINY, Size.TINY, Size.SMALL)

    def preference(self):
        """Return where work would like to run. Left alone, it all goes to one node."""
        machines = self._cluster.machines
        if machines and self._world.chance(self._placing_rate):
            return Preference(node_id=self._world.pick(*machines).node_id)
        return None

    def may_nest(self):
        """True if one more call may run a program of its own."""
        if self._programs_left and self._world.chance(0.6):
            self._programs_left -= 1
            return True
        return False

    def may_create_actor(self):
        self._actors_left -= 1
        return self._actors_left >= 0

    def _rate(self, theme, *rates):
        """Return one of some rates, which is the last and highest in a seed of this theme."""
        return rates[-1] if theme == self.theme else self._world.pick(*rates)

    def _skewed(self, weights):
        factors = THEMES[self.theme]
        return list(weights), [
            weight * (factors.get(name) or self._world.pick(0.1, 1, 1, 3))
            for name, weight in weights.items()
        ]
