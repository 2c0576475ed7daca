"""Fixtures that run `roost why --ray` against the recorded replies of a Ray cluster."""

import contextlib
import json
import os

import pytest

from roost.ray_cluster import reading
from roost_cli.commands import why_ray
from roost_cli.inputs.source import ClusterSource
from tests.ray_cluster.replay import HERE, Replay


@pytest.fixture(autouse=True)
def no_settings_and_no_waits(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(why_ray, "SECOND_READING_DELAY_S", 0)
    monkeypatch.setattr(why_ray, "AUTOSCALER_TIMEOUT_S", 0)
    monkeypatch.setattr(reading, "RAYLETS_TIMEOUT_S", 60)


@pytest.fixture
def replay():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(Replay(*args, **options))
        )


@pytest.fixture
def why(capsys):
    """Give a function that runs the command, and returns its JSON.

    Its `cluster` is a file's path, or the name of a file in clusters/.
    """

    def run(ray, cluster=None, id=""):
        file = HERE / "clusters" / f"{cluster}.yaml" if isinstance(cluster, str) else cluster
        why_ray.why(id, getattr(ray, "address", ray), file and ClusterSource(file), json=True)
        return json.loads(capsys.readouterr().out)

    return run
