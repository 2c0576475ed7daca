"""`roost why --ray` says why work waits in a running Ray cluster, which it only reads.

If the first reading suggests that Ray has missed something, it gives Ray time to act and reads
again. `roost.ray_cluster` does the reading and the diagnosis.
"""

import time

from roost.core.model.phrases import counted
from roost.core.model.spec import ClusterSpec
from roost.ray_cluster.connection import RayConnection, version_warnings
from roost.ray_cluster.diagnosis import AUTOSCALER_TIMEOUT_S, diagnose
from roost.ray_cluster.findings import Diagnosis, RayDemand
from roost.ray_cluster.model import RayModel
from roost.ray_cluster.reading import RayReading, read, read_status
from roost.ray_cluster.waiting import WaitingWork
from roost_cli.inputs.source import ClusterSource
from roost_cli.output.display import show, spinner
from roost_cli.output.messages import print_json, warn
from roost_cli.pages.ray_page import diagnosis_json, diagnosis_page

# Ray tries a waiting group again at least once a second.
SECOND_READING_DELAY_S = 2.0
POLL_S = 0.5


def why(id: str, address: str, source: ClusterSource | None, *, json: bool) -> None:
    """Show why work waits in a live Ray cluster, reading it again if a miss is suspected."""
    connection, spec = RayConnection(address), _spec(source)
    with spinner(f"Reading Ray at {connection.address}") as say:
        version = connection.greet()
        reading = read(connection)
        diagnosis = diagnose(WaitingWork(RayModel(reading, spec)))
        if diagnosis.suspicions:
            say("Reading again, in case Ray is about to act")
            autoscaler_ran = _let_ray_act(connection, reading, diagnosis)
            reading = read(connection)
            diagnosis = diagnose(WaitingWork(RayModel(reading, spec)), diagnosis, autoscaler_ran)
    for warning in (*version_warnings(version), *diagnosis.mismatches):
        warn(warning)
    entries = [entry for entry in diagnosis.entries if _matches(entry[0], id)]
    diagnosis = diagnosis._replace(entries=entries)
    if json:
        print_json(diagnosis_json(diagnosis, connection.address, version))
    else:
        title = f"Ray {version} at {connection.address}: {counted(len(reading.live_nodes), 'node')}"
        nothing = f"Nothing known as {id} is waiting." if id else "Nothing is waiting."
        show(*diagnosis_page(diagnosis, title, nothing))


def _spec(source: ClusterSource | None) -> ClusterSpec | None:
    """Return the spec of the cluster file, if one was given.

    Its findings are left to `roost check`, since they are about running it on Roost.
    """
    if source is None:
        return None
    from roost_cli.inputs import cluster_file

    return cluster_file.load(source).cluster().spec


def _let_ray_act(connection: RayConnection, first: RayReading, diagnosis: Diagnosis) -> bool:
    """Wait until Ray could have acted on what the first reading saw.

    Returns False if its autoscaler was waited for, and did not run in time.
    """
    deadline = time.monotonic() + AUTOSCALER_TIMEOUT_S
    time.sleep(SECOND_READING_DELAY_S)
    while diagnosis.awaits_autoscaler:
        if read_status(connection).scaling.seen_serial >= first.status.usage.serial:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True


def _matches(subject: RayDemand, query: str) -> bool:
    return subject.id.startswith(query) or query in (subject.name, subject.job_id)
