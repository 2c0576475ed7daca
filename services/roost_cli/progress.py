"""Telling the user about nodes as they come and go."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from roost.bus.errors import ClusterError
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost_cli import services, views
from roost_cli.client import Client
from roost_cli.display import console, counted, duration, text
from roost_cli.local import LocalCluster
from roost_cli.supervisor import START_TIMEOUT_S

POLL_S = 0.1
_BACKGROUND_POLL_S = 0.3


class WorkersFailed(ClusterError):
    """The cluster runs, but its minimum workers did not start."""


def note(line: str) -> None:
    console(stderr=True).print(text(f"roost: {line}", "dim"), soft_wrap=True)


@contextlib.contextmanager
def spinner(line: str) -> Iterator[Callable[[str], None]]:
    """Shows on a terminal alone, and leaves nothing behind. Gives a way to change its text."""
    if not console(stderr=True).is_terminal:
        yield lambda _: None
        return
    with console(stderr=True).status(text(line)) as status:
        yield lambda line: status.update(text(line))


class NodeNews:
    """Turns one status after another into lines about what changed."""

    def __init__(self, known: Status | None = None) -> None:
        self._states = {i.id: i.state for i in known.instances} if known else {}

    def lines(self, status: Status) -> list[str]:
        before, self._states = self._states, {i.id: i.state for i in status.instances}
        changes: Counter[tuple[str, str]] = Counter()
        ages: dict[str, float] = {}
        for instance in status.instances:
            was = before.get(instance.id)
            if was is None and instance.state != "ENDED":
                changes[instance.type, "starting"] += 1
            if instance.state == "RUNNING" and was != "RUNNING":
                changes[instance.type, "joined"] += 1
                ages[instance.type] = instance.age_s
            elif instance.state in ("STOPPING", "ENDED") and was not in ("STOPPING", "ENDED"):
                verb = "left" if instance.node_id or was == "RUNNING" else "did not join"
                cause = instance.detail.removeprefix("it was ")  # A line may be about several.
                changes[instance.type, f"{verb} ({cause})" if cause else verb] += 1
        return [
            f"{counted(count, f'{name} node')} {change}"
            + (f" after {duration(ages[name])}" if change == "joined" else "")
            for (name, change), count in changes.items()
        ]


def wait_for_workers(
    cluster: LocalCluster, client: Client, gcs_replicas: int = 1, quiet: bool = False
) -> Status:
    """Until every service answers and every type has its minimum. Each launch has a deadline."""
    news, last_sign_of_life = NodeNews(), time.monotonic()
    with spinner("Waiting for the autoscaler") as say:
        while True:
            cluster.check()
            status = client.status()
            for line in [] if quiet else news.lines(status):
                note(line)
            running, roles = views.workers(status), Counter(s.role for s in status.services)
            short = [t for t in status.node_types if running[t.name] < t.min_workers]
            if not short and roles[services.AUTOSCALER] and roles[services.GCS] >= gcs_replicas:
                return status
            for node_type in short:
                if node_type.launch_error:
                    raise WorkersFailed(
                        f"the {node_type.name} nodes did not start: {node_type.launch_error}"
                    )
            if any(instance.state == "LAUNCHING" for instance in status.instances):
                last_sign_of_life = time.monotonic()
                counts = (f"{running[t.name]} of {t.min_workers} {t.name}" for t in short)
                say(f"Waiting for workers: {', '.join(counts)}")
            elif time.monotonic() - last_sign_of_life > START_TIMEOUT_S:
                raise WorkersFailed(f"the autoscaler has done nothing for {START_TIMEOUT_S:.0f} s")
            time.sleep(POLL_S)


@contextlib.contextmanager
def node_news(client: Client) -> Iterator[None]:
    """Note each change in the background. Plain lines, as a script shares the terminal."""
    done = threading.Event()

    def watch() -> None:
        # The script has its own errors for a cluster that is gone. A closed client is a ValueError.
        with contextlib.suppress(ClusterError, ValueError):
            news = NodeNews(client.status())
            while not done.wait(_BACKGROUND_POLL_S):
                for line in news.lines(client.status()):
                    note(line)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        client.close()
        watcher.join()
