"""Tests what `roost up` checks before it uses a provider. No test here gets as far as an API."""

import os
import pty

import pytest

from roost.config.files.cluster import read_cluster
from roost_cli.local.preflight import spending

AWS = """
cluster_name: big
max_workers: 5
provider: {type: aws, region: us-west-2}
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  cpu: {resources: {CPU: 8}, min_workers: 2, max_workers: 5, price: 0.5}
  gpu: {resources: {GPU: 1}, max_workers: 2, price: 4}
"""
SPENDING = "launches 2 workers (1.00 an hour) on aws now, and up to 5 (9.50 an hour)"


@pytest.fixture
def without_boto3(sandbox):
    sandbox.write("boto3.py", "raise ModuleNotFoundError('no', name='boto3')")
    return {"PYTHONPATH": str(sandbox.folder)}


def test_a_price_is_given_only_where_every_type_has_one():
    spec = read_cluster(AWS.replace(", price: 4", "").encode(), "c.yaml").spec
    assert spending(spec).endswith("(1.00 an hour) on aws now, and up to 5 as work needs them")


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ([], 2, ["--host", "--local"]),
        (["--host=127.0.0.1"], 2, [SPENDING, "--yes", "--local"]),
        (["--host=127.0.0.1", "--yes"], 1, ["needs the package boto3", "pip install '.[aws]'"]),
    ],
)
def test_up_starts_nothing_until_all_is_clear(sandbox, without_boto3, options, status, words):
    done = sandbox.roost("up", sandbox.write("c.yaml", AWS), *options, env=without_boto3)
    assert done.returncode == status
    assert all(word in done.stderr for word in words), done.stderr
    assert sandbox.processes() == []
    assert not sandbox.state_dir.exists()


@pytest.mark.parametrize(("answer", "goes_on"), [("y", True), ("", False), ("no", False)])
def test_at_a_terminal_up_asks(sandbox, without_boto3, answer, goes_on):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    file = sandbox.write("c.yaml", AWS)
    done = sandbox.roost("up", file, "--host=127.0.0.1", stdin=terminal, env=without_boto3)
    os.close(keyboard), os.close(terminal)
    assert f"{SPENDING} as work needs them. Go on?" in done.stderr
    assert ("boto3" in done.stderr) == goes_on


def test_apply_says_that_a_rehearsal_stays_one(start_cluster):
    cluster = start_cluster(AWS.replace("min_workers: 2, ", ""), "--local")
    assert "the nodes stay local processes" in cluster.roost("apply", cluster.file).stderr
    assert cluster.status()["provider"] == "process"
