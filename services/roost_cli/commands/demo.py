"""`roost demo` is a tour of a real, throwaway cluster, of which this process is the driver.

The narration is fixed, and all else is read from the cluster. A step's docstring is the title that
the user sees.
"""

import contextlib
import io
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rich.console import RenderableType

import roost
from roost.config.files.cluster import read_cluster
from roost.core.model.phrases import counted
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.spec import ClusterSpec
from roost.core.model.states import GroupState
from roost.exceptions import RayError
from roost.local_cluster import services
from roost.system.errors import ClusterError
from roost.util import placement_group, remove_placement_group
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost_cli.control import node_changes
from roost_cli.control.client import POLL_S, ControlClient
from roost_cli.local import lifecycle
from roost_cli.output.display import console, show, spinner, text
from roost_cli.output.messages import print_json
from roost_cli.pages import status_page

CLUSTER_FILE = b"""
cluster_name: demo
max_workers: 4
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  cpu: {resources: {CPU: 2}, max_workers: 3, price: 0.10}
  gpu: {resources: {CPU: 4, GPU: 2}, max_workers: 1, price: 1.50}
"""
_STEP_TIMEOUT_S = 45
_READING_PAUSE_S = 2.5
_IDLE_TIMEOUT_S = 2


class _Narrator:
    """Prints the tour, and follows the cluster that it is about."""

    def __init__(self, client: ControlClient, spec: ClusterSpec, stderr: bool) -> None:
        self.client = client
        self.spec = spec
        self._stderr = stderr
        self._node_changes = node_changes.NodeChanges()

    def begin(self, title: str) -> None:
        if console(self._stderr).is_terminal:
            time.sleep(_READING_PAUSE_S)
        show("", text(title, "bold"), stderr=self._stderr)

    def say(self, narration: str, *code: str) -> None:
        self.show(text(narration))
        show(*(text(f">>> {line}", "cyan") for line in code), stderr=self._stderr, indent=3)

    def show(self, *parts: RenderableType) -> None:
        show(*parts, stderr=self._stderr, indent=3)

    def show_workers(self, status: Status, node_type: str) -> None:
        self.show(
            "", status_page.nodes_table([node for node in status.nodes if node.type == node_type])
        )

    def until(self, what: str, condition: Callable[[Status], object]) -> Status:
        """Return the first status that meets the condition, and report nodes that come and go."""
        deadline = time.monotonic() + _STEP_TIMEOUT_S
        while time.monotonic() < deadline:
            status = self.client.status()
            self.show(*(text(f"* {line}", "green") for line in self._node_changes.lines(status)))
            if condition(status):
                return status
            time.sleep(POLL_S / 2)
        raise ClusterError(f"the demo waited {_STEP_TIMEOUT_S} s for {what}, in vain")

    def explain(self, outlook: Outlook) -> Status:
        """Wait until some work has a reason with this outlook, and show what waits."""
        status = self.until("a reason", lambda s: any(w.outlook == outlook for w in s.waiting))
        self.show("", status_page.waiting_list(status.waiting))
        return status


def tour(*, json: bool) -> None:
    """Run each step of the demo on a throwaway cluster, and describe what happens."""
    spec = read_cluster(CLUSTER_FILE, "the demo's cluster file").spec
    steps = (_scale_up, _group, _shares, _impossible, _scale_down)
    seen = []
    with lifecycle.throwaway(spec) as cluster:
        with spinner("Starting a throw-away cluster"):
            cluster.wait_until_ready()
        # From here on this process is a driver like any other, of this cluster alone.
        environment = services.environment(cluster.state_dir)
        os.environ.clear()
        os.environ.update(environment)
        narrator = _Narrator(ControlClient.of_state_dir(cluster.state_dir), spec, stderr=json)
        _introduce(narrator, json)
        roost.init()
        try:
            for number, step in enumerate(steps, 1):
                narrator.begin(f"{number}. {step.__doc__}")
                # The driver's own notice of waiting work would only repeat what the step shows.
                with contextlib.redirect_stderr(io.StringIO()):
                    status = status_page.as_json(step(narrator), narrator.client.address)
                seen.append({"title": step.__doc__, "status": status})
        except RayError as error:
            raise ClusterError(f"the demo's work failed: {error}") from None
        finally:
            roost.shutdown()
    show("", "The cluster is gone. For one of your own, see `roost up --help`.", stderr=json)
    if json:
        print_json({"steps": seen})


def _introduce(narrator: _Narrator, stderr: bool) -> None:
    show(text("Roost: work that can run, runs; work that cannot says why.", "bold"), stderr=stderr)
    narrator.say(
        "This is a real cluster. Its nodes are processes on this machine, with logical "
        "resources, so you need no GPU and the prices cost you nothing."
    )
    narrator.show("", status_page.node_types_table(narrator.client.status()))


def _scale_up(narrator: _Narrator) -> Status:
    """A head with no CPU scales up"""

    def where() -> str:
        time.sleep(2)
        return str(roost.get_runtime_context().get_node_id())

    work = roost.remote(num_cpus=1, name="work")(where)

    narrator.say(
        "Five tasks need a CPU each, and the cluster has none. Roost launches the cheapest "
        "nodes that hold them.",
        "results = [work.remote() for _ in range(5)]",
    )
    results = [work.remote() for _ in range(5)]
    status = narrator.until(
        "the tasks to start", lambda s: status_page.workers(s) and not s.waiting
    )
    narrator.show_workers(status, "cpu")
    nodes = roost.get(results, timeout=_STEP_TIMEOUT_S)
    narrator.show(
        "", text(f"{counted(len(nodes), 'task')} ran on {counted(len(set(nodes)), 'node')}.")
    )
    return status


def _group(narrator: _Narrator) -> Status:
    """A group is placed when its node arrives"""
    narrator.say(
        "A placement group reserves all of its bundles or none. No node can hold this one yet.",
        'placement_group([{"CPU": 1, "GPU": 1}] * 2, "STRICT_PACK", name="train")',
    )
    group = placement_group([{"CPU": 1, "GPU": 1}] * 2, "STRICT_PACK", name="train")
    status = narrator.until(
        "a launch",
        lambda s: _placed(s) or any(w.reason == ReasonCode.NODE_LAUNCHING for w in s.waiting),
    )
    if status.waiting:
        narrator.show("", status_page.waiting_list(status.waiting), "")
    status = narrator.until("the group", _placed)
    narrator.show("", status_page.groups_table(status.groups))
    remove_placement_group(group)
    return status


def _placed(status: Status) -> bool:
    return any(group.state == GroupState.CREATED for group in status.groups)


def _model() -> Any:
    """Return an actor class whose one method says which GPU it was given."""

    @roost.remote(num_cpus=0)
    class Model:
        """Stands for a model that is served on a share of a GPU."""

        def gpu(self) -> str:
            return os.environ["CUDA_VISIBLE_DEVICES"]

    return Model


def _shares(narrator: _Narrator) -> Status:
    """Shares of GPUs are counted device by device"""
    shares = (0.6, 0.6, 0.25)
    narrator.say(
        "With the group removed, three actors share that node's two GPUs.",
        f"[Model.options(num_gpus=share).remote() for share in {shares}]",
    )
    models = [_model().options(num_gpus=share).remote() for share in shares]
    devices = roost.get([model.gpu.remote() for model in models], timeout=_STEP_TIMEOUT_S)
    narrator.show(*(text(f"{s} sees GPU {d}") for s, d in zip(shares, devices, strict=True)))
    narrator.show_workers(narrator.client.status(), "gpu")
    narrator.show("")
    narrator.say(
        "The free shares add up to more than half a GPU, but lie on two devices.",
        "Model.options(num_gpus=0.5).remote()",
    )
    models.append(_model().options(num_gpus=0.5).remote())
    status = narrator.explain(Outlook.QUEUED)
    for model in reversed(models):
        roost.kill(model)
    return status


def _impossible(narrator: _Narrator) -> Status:
    """An impossible request is explained"""
    narrator.say(
        "This actor can never run here. Roost buys nothing for it, and `roost why` says what "
        "would help.",
        "Model.options(num_gpus=4).remote()",
    )
    model = _model().options(num_gpus=4).remote()
    status = narrator.explain(Outlook.NEVER)
    roost.kill(model)
    return status


def _scale_down(narrator: _Narrator) -> Status:
    """Idle nodes leave"""
    narrator.say(
        f"The work is done. As `roost apply` would, we cut the idle timeout from "
        f"{narrator.spec.idle_timeout_ms // 60_000} minutes to {_IDLE_TIMEOUT_S} seconds."
    )
    narrator.client.apply(replace(narrator.spec, idle_timeout_ms=_IDLE_TIMEOUT_S * 1000).to_proto())
    status = narrator.until("the nodes to leave", lambda s: not status_page.workers(s))
    narrator.show("", status_page.node_types_table(status))
    return status
