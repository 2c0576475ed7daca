"""The faults in which Redis comes back empty or behind.

A GCS heals it, so they may come anywhere in a series. `lose_data` also kills every GCS, which ends
the cluster, so it is a run's last.
"""

import signal
import time

from roost.store.actor_backups import ActorBackupStore
from roost.system.errors import Unavailable
from tests.chaos.checks import RECOVERY_TIMEOUT_S, until
from tests.chaos.faults import fault
from tests.support.waiting import wait_until

LOST = "Redis has lost data"


@fault(3)
def empty_redis(rig, chance):
    _heals(rig, lambda: rig.redis.restart_with(None))


@fault(3)
def roll_redis_back(rig, chance):
    copy = _earlier_copy(rig, chance.choice([1, 3, 30]))
    _heals(rig, lambda: rig.redis.restart_with(copy))


@fault(1)
def lose_redis_twice(rig, chance):
    """Lose data again before, during or just after the heal."""
    copies = chance.sample([None, _earlier_copy(rig, 5)], 2)

    def lose():
        rig.redis.restart_with(copies[0])
        time.sleep(chance.uniform(0.3, 1.2))
        rig.redis.restart_with(copies[1])

    _heals(rig, lose)


def _earlier_copy(rig, batches):
    """Return a copy of Redis' files, once the log has grown by at least this many batches since."""
    copy = rig.redis.copy_data()
    end = rig.witness.current().sequence + batches

    def has_grown():
        rig.ask_for_a_round()
        return rig.witness.current().sequence >= end

    until(has_grown)
    return copy


def _heals(rig, lose):
    """Lose data, and check that it is healed with its backups, and that no steady node dies."""
    witness, backups = rig.witness, ActorBackupStore(rig.witness.store)
    state = witness.current()
    steady = {id for id, node in state.nodes.live.items() if node.info.node_type != "burst"}
    steady -= {id for id in steady if state.nodes.live[id].drain}
    backed_up = [
        id
        for id, actor in state.actors.live.items()
        if actor.spec.max_restarts < 0 and witness.ask(backups.is_whole(id))
    ]
    heals = witness.heals
    lose()

    def is_healed():
        try:
            if witness.ask(witness.store.redis.command("EXISTS", witness.store.key("needed"))):
                return False
            live = witness.current().actors.live
            is_whole = witness.ask(witness.log.end()) >= witness.state.sequence
            stored = (witness.ask(backups.is_whole(id)) for id in backed_up if id in live)
            return is_whole and witness.heals > heals and all(stored)
        except Unavailable:
            return False

    until(is_healed)
    rig.status()
    assert steady <= witness.current().nodes.live.keys(), "a node died of Redis' outage"


def lose_data(rig, behind):
    """Lose data and every GCS at once, and check that this is reported and nothing is decided."""
    _come_back_with_less(rig, behind)
    _is_named(rig)
    instances, log_end = rig.instances(), rig.witness.ask(rig.witness.log.end())
    _restart_gcs_and_autoscaler(rig)
    _is_named(rig)
    since_s = time.monotonic()
    for driver in rig.drivers:
        wait_until(
            lambda d=driver: rig.journal["call"][d.name]["began_s"] > since_s, RECOVERY_TIMEOUT_S
        )
        wait_until(lambda d=driver: LOST in d.said(), RECOVERY_TIMEOUT_S)
    assert rig.witness.ask(rig.witness.log.end()) == log_end, "something was decided"
    assert rig.instances() == instances, "an instance was launched or ended"
    assert not rig.journal["wrong"]
    down = rig.cluster.roost("down")
    assert down.returncode == 0, down.stderr
    assert not rig.instances()


def _come_back_with_less(rig, behind):
    """Restart every GCS, and Redis from an old backup if `behind`, or else with no data."""
    backup = rig.redis.copy_data()
    # An instance that the backup does not know of is the one at risk.
    rig.api.stop(RECOVERY_TIMEOUT_S)
    launches = rig.witness.current().launches
    rig.signal(next(pid for id, pid in rig.instances() if id.startswith("gpu")), signal.SIGKILL)

    def is_replaced():
        state = rig.witness.current()
        kinds = [(each.node_type.name, each.state) for each in state.instances.live.values()]
        return state.launches > launches and kinds == [("gpu", "RUNNING")] * 2

    wait_until(is_replaced, RECOVERY_TIMEOUT_S)
    since_s = time.monotonic()
    wait_until(
        lambda: all(n["began_s"] > since_s for n in rig.journal["call"].values()),
        RECOVERY_TIMEOUT_S,
    )
    rig.redis.kill()
    for process in rig.running("roost_gcs"):
        rig.signal(process.pid, signal.SIGKILL)
    rig.redis.restart_with(backup if behind else None)


def _is_named(rig):
    wait_until(lambda: LOST in rig.cluster.roost("status").stderr, RECOVERY_TIMEOUT_S)


def _restart_gcs_and_autoscaler(rig):
    logs = [
        rig.cluster.state_dir / "logs" / f"{name}.log" for name in ("gcs-1", "gcs-2", "autoscaler")
    ]
    services = *rig.running("roost_gcs"), *rig.running("roost_autoscaler")
    # Stopped first, so that the sizes have all that they log, and nothing of their successors'.
    for process in services:
        rig.signal(process.pid, signal.SIGSTOP)
    sizes = [(log, log.stat().st_size) for log in logs]
    for process in services:
        rig.signal(process.pid, signal.SIGKILL)
    # What each new one logs first is why it does nothing.
    for log, size_bytes in sizes:
        wait_until(lambda log=log, old=size_bytes: log.stat().st_size > old, RECOVERY_TIMEOUT_S)
