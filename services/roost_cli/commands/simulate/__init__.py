"""`roost simulate` runs a workload, or an export's work, in virtual time. It needs no cluster.

`answer` writes its JSON, and `queue_moves` puts jobs in other queues.
"""

from collections.abc import Sequence
from json import dumps
from pathlib import Path

from roost.config.cluster_config import ClusterConfig
from roost.config.files.cluster import read_content, source_name
from roost.config.files.workload import SIZE_FACTOR, read_timed_workload
from roost.core.model.errors import InvalidInput, InvariantError
from roost.history.export_file import MAGIC, ExportFile
from roost.simulation import timed_work
from roost.simulation.outcome import Outcome
from roost.simulation.replay import read_recording
from roost_cli.commands.simulate.answer import answer
from roost_cli.commands.simulate.queue_moves import QueueMoves
from roost_cli.inputs import cluster_file
from roost_cli.inputs.cluster_file import FileFinding
from roost_cli.inputs.source import ClusterSource
from roost_cli.output.messages import warn


def simulate(
    source: ClusterSource,
    workload_file: Path,
    queue_options: Sequence[str],
    *,
    everything: bool,
    json: bool,
) -> None:
    """Show what would become of a workload, and for an export what really did."""
    cluster_file.check_stdin_is_read_once(source.file, source.prices, source.queues, workload_file)
    loaded = cluster_file.load_to_run(source)
    cluster, findings, real = loaded.cluster(), loaded.findings, None
    moves = QueueMoves(queue_options, cluster.spec.queue_specs)
    name, content = source_name(workload_file), read_content(workload_file, SIZE_FACTOR)
    if content.startswith(MAGIC):
        if name != str(workload_file):
            raise InvalidInput("an export cannot be read from stdin: name its file")
        outcome, real = _replay(cluster, workload_file, moves)
    else:
        entries, about_workload = read_timed_workload(content, name, cluster.spec.queue_specs)
        more = [FileFinding(name, finding) for finding in about_workload]
        cluster_file.report(more)
        findings = findings + more
        entries = [entry._replace(job=moves.moved(entry.job)) for entry in entries]
        moves.check()
        outcome = timed_work.simulate(cluster.spec, entries, cluster.launch_ms)
    if json:
        print(dumps(answer(outcome, real) | {"findings": [each.to_json() for each in findings]}))
        return
    from roost_cli.output.display import show
    from roost_cli.pages.simulation_page import SimulationPage

    show(*SimulationPage(cluster, outcome, real, everything).parts())


def _replay(cluster: ClusterConfig, path: Path, moves: QueueMoves) -> tuple[Outcome, Outcome]:
    """Return the outcome of an export's work on this cluster, and its real one, over equal times.

    A type with no `launch_s` takes as long as it really did, or else as the slowest that did.
    """
    try:
        entries, real, real_launch_ms, has_requests = read_recording(ExportFile(path), moves.moved)
    except InvariantError as error:
        problem = f"this Roost cannot follow {path}, which may be from a newer one"
        raise InvalidInput(f"{problem}: {error}") from None
    if has_requests:
        warn(f"{path} has calls of request_resources, which are not replayed")
    moves.check()
    slowest_ms = max(real_launch_ms.values(), default=0)
    launch_ms = {name: real_launch_ms.get(name, slowest_ms) for name in cluster.spec.types}
    launch_ms.update(cluster.launch_ms)
    return timed_work.simulate(cluster.spec, entries, launch_ms, real.end_ms), real
