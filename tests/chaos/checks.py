"""Checks what must hold after each fault, and once the load has ended."""

import dataclasses
import time
from collections import Counter

from roost.core.explain.cause_words import cause_words
from roost.core.views import status
from tests.chaos.rig import STEADY_WORKERS
from tests.support.control_client import without_measurements
from tests.support.waiting import wait_until

RECOVERY_TIMEOUT_S = 90.0
_POLL_S = 0.1


def after_fault(rig):
    """Wait until the cluster has recovered, and check that nothing was lost or done twice."""
    since_s = time.monotonic()
    rig.ask_for_a_round()
    until_none(lambda: _stalled(rig, since_s))
    until_none(lambda: _not_running(rig))
    until_none(lambda: _stray_raylets(rig))
    for driver in rig.drivers:
        driver.may_end = False
    _nothing_went_wrong(rig)
    _tries_follow_lost_nodes(rig)
    _lost_owners_died(rig)
    wait_until(lambda: _live_state_is_the_fold(rig), RECOVERY_TIMEOUT_S)


def at_rest(rig):
    """Stop the load, and check that only detached work is left, on the fewest nodes."""
    rig.api.stop(RECOVERY_TIMEOUT_S)
    rig.control.CancelJob(job_id=rig.job.name)
    for driver in rig.drivers:
        driver.process.kill()
    until_none(lambda: _left_over(rig))
    until_none(lambda: _stray_raylets(rig) + _stray_workers(rig))
    _nothing_went_wrong(rig)
    runs = Counter(rig.api.runs.read_text().split())
    for id in rig.journal["job"]:
        # Only so many ended jobs are remembered.
        if job := rig.witness.state.jobs.get(id):
            ran = job.state == "SUCCEEDED" and runs[id] == 1
            assert ran or (job.state == "FAILED" and "node" in cause_words(job.cause)), job


def work_checked(rig):
    """Return how much of each kind of work the load has done and checked so far."""
    journal = rig.journal
    return Counter(
        {
            "rounds of tasks were right": journal.count("round"),
            "runs of actor calls were in order": journal.count("call"),
            "pipelines were right": journal.count("pipeline"),
            "first stages of pipelines ran again": journal.count("loaded") - len(journal["loaded"]),
            "nested results ended with their owner's node": journal.count("owner died"),
            "tries of the submitted job followed a lost one": journal.count("try") - 1,
        }
    )


def until(condition):
    """Wait for as long as a recovery may take until a condition holds, and return its value."""
    return wait_until(condition, RECOVERY_TIMEOUT_S, interval_s=_POLL_S)


def until_none(problems):
    """Wait until a function lists no problem, and fail with those that remain."""
    deadline_s = time.monotonic() + RECOVERY_TIMEOUT_S
    while found := problems():
        assert time.monotonic() < deadline_s, f"after {RECOVERY_TIMEOUT_S:.0f} s: {found}"
        time.sleep(_POLL_S)


def _stalled(rig, since_s):
    """List the parts of the load that have finished nothing which began after `since_s`.

    A driver that a fault has ended is started again.
    """
    _nothing_went_wrong(rig)
    for driver in rig.drivers:
        if driver.process.poll() is not None:
            # The head may be starting again.
            rig.status()
            driver.restart()
    due = [("round", rig.api), *((kind, d) for kind in ("round", "call") for d in rig.drivers)]
    due += [("call", rig.job), ("pipeline", rig.remote)]
    job = rig.witness.current().jobs[rig.job.name]
    assert job.id in rig.witness.state.jobs.live, (
        f"the submitted job ended: {cause_words(job.cause)}"
    )
    return [
        f"{source.name} has finished no {kind}"
        for kind, source in due
        if rig.journal[kind].get(source.name, {"began_s": 0})["began_s"] < since_s
    ]


def _nothing_went_wrong(rig):
    assert not rig.journal["wrong"], list(rig.journal["wrong"])
    twice = [id for id, count in Counter(rig.api.runs.read_text().split()).items() if count > 1]
    assert not twice, f"these jobs ran twice: {twice}"


def _tries_follow_lost_nodes(rig):
    """Check that each try of the submitted job ran once, and was the last unless its node died."""
    tries = rig.job.tries()
    assert rig.journal.count("try") <= len(rig.job.tries()), "a try ran twice"
    state = rig.witness.current()
    last = state.jobs[rig.job.name].tries
    assert max(tries) <= last, f"the log counts {last} tries, and these ran: {tries}"
    needless = [n for n, node_id in tries.items() if n < last and node_id in state.nodes.live]
    assert not needless, f"the tries {needless} were given up, though their nodes live"


def _lost_owners_died(rig):
    """Check that each object which a pipeline lost with its owner had an owner that crashed."""
    owner_ids = {note["node"] for note in rig.journal["owner died"].values()}
    alive = owner_ids & rig.witness.current().nodes.live.keys()
    assert not alive, f"objects were lost with owners that live: {alive}"


def _not_running(rig):
    """List the acknowledged actors and groups that do not run again yet.

    Fail at once if any acknowledged work is missing from the state, or a removed group is back.
    """
    actors, groups, jobs, removed = (rig.journal[k] for k in ("actor", "group", "job", "removed"))
    state = rig.witness.current()
    given_up = rig.journal["given up"]
    named = {actor.spec.name: actor for actor in state.actors.live.values()}
    kept = {name: named.get(name) for name in actors if name not in given_up}
    kept |= {id: state.groups.live.get(id) for id in groups if id not in given_up}
    lost = [id for id, found in kept.items() if not found or found.state == "REMOVED"]
    lost += [id for id in list(jobs)[-1000:] if not state.jobs.get(id)]
    assert not lost, f"acknowledged and then lost: {lost}"
    back = [id for id, g in state.groups.live.items() if id in removed and g.state != "REMOVED"]
    assert not back, f"removed and then back: {back}"
    return [
        f"{id} is {found.state}"
        for id, found in kept.items()
        if found.state not in ("ALIVE", "CREATED")
    ]


def _stray_raylets(rig):
    """List the instances on which the log and the running processes disagree."""
    running = Counter(id for id, _ in rig.instances())
    assert all(count == 1 for count in running.values()), f"started twice: {running}"
    logged = rig.witness.current().instances.live
    return [f"{id} runs, but is not in the log" for id in running if id not in logged] + [
        f"{id} is in the log, but does not run"
        for id, instance in logged.items()
        if instance.state == "RUNNING" and id not in running
    ]


def _stray_workers(rig):
    """List the workers that outlived their job, and processes that no supervisor or raylet owns."""
    roots = [*rig.running("roost_supervisor"), *rig.running("roost_raylet")]
    owned = {process for root in roots for process in (root, *root.children(recursive=True))}
    found = [f"{process} has no owner" for process in set(rig.cluster.processes()) - owned]
    workers = {
        note["pid"] for role, note in rig.journal["worker"].items() if "detached" not in role
    }
    return found + [f"{process} outlived its job" for process in owned if process.pid in workers]


def _left_over(rig):
    """List what should have ended with the load, and has not yet."""
    state = rig.witness.current()
    found = [f"job {id}" for id in state.jobs.live if id not in state.actors.live]
    found += [f"actor {id}" for id, actor in state.actors.live.items() if not actor.spec.name]
    found += [f"group {id}" for id in state.groups.live if id not in rig.journal["group"]]
    found += [f"lease {id}" for id, lease in state.leases.items() if lease.kind != "actor"]
    if len(state.instances.live) != STEADY_WORKERS:
        found.append(f"instances {list(state.instances.live)}")
    return found


def _live_state_is_the_fold(rig):
    """Check that the leader's status, a fold from a snapshot and a fold from the start agree.

    Return False if the log moved on too fast to compare them.
    """
    live = without_measurements(rig.status())
    if (fresh := rig.witness.fresh_fold(live.sequence)) is None:
        return False
    rig.witness.fold_to(live.sequence)
    found = list(_differences(fresh, rig.witness.state, "state"))
    assert not found, f"the fold from a snapshot is not the fold from the start: {found[:5]}"
    folded = status.status(fresh, fresh.time_ms)
    for table in ("nodes", "node_types", "instances", "jobs", "actors", "groups"):
        assert _logged(getattr(live, table)) == _logged(getattr(folded, table)), table
    return True


def _differences(one, other, path):
    if one == other:
        return
    if dataclasses.is_dataclass(one) and type(one) is type(other):
        for name in (field.name for field in dataclasses.fields(one) if field.compare):
            yield from _differences(getattr(one, name), getattr(other, name), f"{path}.{name}")
    elif isinstance(one, dict) and one.keys() == other.keys():
        for key in one:
            yield from _differences(one[key], other[key], f"{path}[{key}]")
    else:
        yield f"{path}: {one!r:.300} and {other!r:.300}"


def _logged(records):
    """Return the records without the fields that depend on the clock or on heartbeats."""
    for record in records:
        for field in {"age_s", "idle_s", "obstacle"} & set(record.DESCRIPTOR.fields_by_name):
            record.ClearField(field)
    return list(records)
