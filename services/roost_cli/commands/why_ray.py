"""why --ray: the reasons of a running Ray cluster, which it only reads."""

import time

from roost.core.model.phrases import counted
from roost.core.model.spec import ClusterSpec
from roost.ray_cluster.connection import TESTED_VERSION, RayConnection, is_tested
from roost.ray_cluster.diagnosis import diagnose
from roost.ray_cluster.entries import Diagnosis, RayDemand
from roost.ray_cluster.reading import RayReading, read, read_status
from roost_cli.inputs.source import Source
from roost_cli.output.display import show, spinner
from roost_cli.output.messages import print_json, warn
from roost_cli.output.ray_page import diagnosis_json, diagnosis_page

# Ray tries a waiting group again at least once a second.
SECOND_LOOK_S = 2.0
# Its autoscaler takes a turn every 5 s.
AUTOSCALER_PATIENCE_S = 15.0
POLL_S = 0.5


def why(id: str, address: str, source: Source | None, *, json: bool) -> None:
    connection, spec = RayConnection(address), _spec(source)
    with spinner(f"Reading Ray at {connection.address}") as say:
        version = connection.greet()
        reading = read(connection)
        diagnosis = diagnose(reading, spec)
        if diagnosis.suspicions:
            say("Reading again, in case Ray is about to act")
            turned = _let_ray_act(connection, reading, diagnosis)
            reading = read(connection)
            diagnosis = diagnose(reading, spec, diagnosis, turned)
    if not is_tested(version):
        major, minor = TESTED_VERSION
        warn(f"this is Ray {version}, and Roost was tested with Ray {major}.{minor}")
    for mismatch in diagnosis.mismatches:
        warn(mismatch)
    entries = [entry for entry in diagnosis.entries if _is_meant(entry[0], id)]
    diagnosis = diagnosis._replace(entries=entries)
    if json:
        print_json(diagnosis_json(diagnosis, connection.address, version))
    else:
        title = f"Ray {version} at {connection.address}: {counted(len(reading.live_nodes), 'node')}"
        nothing = f"Nothing known as {id} is waiting." if id else "Nothing is waiting."
        show(*diagnosis_page(diagnosis, title, nothing))


def _spec(source: Source | None) -> ClusterSpec | None:
    """A file's findings are left to `roost check`: they are about running it on Roost."""
    if source is None:
        return None
    from roost_cli.inputs import cluster_file

    return cluster_file.load(source).cluster().spec


def _let_ray_act(connection: RayConnection, first: RayReading, diagnosis: Diagnosis) -> bool:
    """False if Ray's autoscaler should have acted on what the first reading saw, and has not."""
    deadline = time.monotonic() + AUTOSCALER_PATIENCE_S
    time.sleep(SECOND_LOOK_S)
    while diagnosis.awaits_autoscaler:
        if read_status(connection).scaling.seen_serial >= first.status.usage.serial:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True


def _is_meant(subject: RayDemand, query: str) -> bool:
    return subject.id.startswith(query) or query in (subject.name, subject.job_id)
