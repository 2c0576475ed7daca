"""The fault in which Redis comes back empty or behind.

It ends the cluster, so it is a run's last.
"""

import shutil
import signal
import time

from tests.chaos.checks import RECOVERY_TIMEOUT_S
from tests.support.waiting import wait_until

LOST = "Redis has lost data"


def lose_data(rig, behind):
    """Make Redis lose data, and check that the loss is reported and nothing more is decided."""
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
    """Restart Redis from an old backup if `behind`, and otherwise with no data."""
    backup = rig.cluster.folder / "backup"
    with rig.paused(rig.redis.process.pid):
        shutil.copytree(rig.redis.data, backup)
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
    shutil.rmtree(rig.redis.data)
    if behind:
        backup.rename(rig.redis.data)
    rig.redis.start()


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
