"""The faults that the load must come through with its jobs, objects and calls whole.

They join those of `faults` in FAULTS when this module is imported.
"""

import signal

from roost.internal.causes_pb2 import Cause
from tests.chaos.checks import until
from tests.chaos.faults import fault, kill_head


def _node_of_job(rig):
    """Return the number of the submitted job's try and its node, once that try has got going."""

    def running():
        state = rig.witness.current()
        job = state.jobs[rig.job.name]
        if job.node_id and rig.job.tries().get(job.tries) == job.node_id:
            return job.tries, state.nodes[job.node_id]
        return None

    return until(running)


@fault(3)
def kill_node_of_job(rig, chance):
    """Kill the submitted job's node, and check that the job runs again on another."""
    number, node = _node_of_job(rig)
    rig.signal(node.info.pid, signal.SIGKILL)
    until(lambda: max(rig.job.tries()) > number)


@fault(2)
def kill_every_worker_node(rig, chance):
    """Take every copy of the pipelines' results at once."""
    for node in rig.control.workers():
        rig.signal(node.pid, signal.SIGKILL)


@fault(2)
def kill_head_after_handover(rig, chance):
    """Check that the submitted job outlives the head, with objects from a node that has left."""
    number, _ = _node_of_job(rig)
    seed = chance.getrandbits(48)
    maker_id = until(rig.job.order("make", seed))["node"]
    until(lambda: maker_id not in rig.witness.current().nodes.live)
    cause = rig.witness.state.nodes[maker_id].cause
    assert cause.code == Cause.IDLE, cause
    head_id = rig.witness.state.head().id
    kill_head(rig, chance)
    until(lambda: head_id not in rig.witness.current().nodes.live)
    assert until(rig.job.order("read", seed))["number"] == number


@fault(1)
def stop_and_resume(rig, chance):
    """Run `roost stop` and `roost up`, and check that this costs the submitted job one try."""
    number, _ = _node_of_job(rig)
    for driver in rig.drivers:
        driver.may_end = True
    assert rig.cluster.json("stop")["stopped"]
    assert not rig.running("roost_raylet") | rig.running("roost_gcs")
    rig.up()
    until(lambda: max(rig.job.tries()) > number)
    assert _node_of_job(rig)[0] == number + 1
    until(lambda: all(driver.process.poll() is not None for driver in rig.drivers))
