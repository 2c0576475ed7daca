"""Tests `docker` and `file_mounts` on the emulated EC2, whose instances use the real engine."""

import os
import shlex
import shutil
import uuid
from pathlib import Path

import pytest

from tests.infra.docker.conftest import engine  # noqa: F401
from tests.infra.docker.engine import docker
from tests.infra.ec2.clusters import MACHINE, UP, cluster_file, eventually

pytestmark = pytest.mark.timeout(600)

REPORT = 'echo "$(id -u) $LANG $SET_UP $(cat ~/code/version) $(stat -c %a:%u ~/code/version)"'
SHARED_MEMORY = "df --output=size -B1 /dev/shm | tail -n 1"


@pytest.fixture
def container_name(engine, cloud, cluster):  # noqa: F811
    """Let the instances call this engine, and give a name for their container."""
    # An instance has a home of its own, where the command would not find the engine's address.
    own = {"DOCKER_CONFIG": Path.home() / ".docker"}
    own |= {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    words = ["env", *(f"{name}={value}" for name, value in own.items()), shutil.which("docker")]
    cloud.boot.tools["docker"] = f'exec {shlex.join(words)} "$@"'
    yield (name := f"roost-test-{uuid.uuid4().hex[:8]}")
    docker("rm", "--force", name, check=False)


def test_nodes_run_in_the_container_with_the_files_of_the_last_apply(
    cloud, cluster, container_name
):
    (code := cluster.folder / "code").mkdir()
    (code / "version").write_text("one")
    (code / "version").chmod(0o600)
    file = cluster_file(
        {"w": {"node_config": MACHINE, "docker": {"worker_run_options": ["--user nobody"]}}},
        max_workers=1,
        docker={
            "image": os.environ["ROOST_BASE_IMAGE"],
            "container_name": container_name,
            "pull_before_run": False,
            "run_options": ["-e HOME=/var/tmp"],
        },
        file_mounts={"~/code": "code"},
        initialization_commands=["cp $TMPDIR/ray_tmp_mount/default/~/code/version seen-outside"],
        setup_commands=[
            """echo "export SET_UP=$(cat ~/code/version)" >> ~/.profile""",
            "docker ps --format {{.Names}} >containers",
        ],
    )
    cluster.up(file, *UP)

    def run(command):
        done = cluster.roost(
            "submit", "--cpu", "1", "--", "sh", "-c", command, cwd="/", timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    assert run(REPORT) == "65534 C.UTF-8 one one 600:65534"
    assert int(run(SHARED_MEMORY)) > 2**28
    [first] = cloud.boot.machines.values()
    assert (first.folder / "seen-outside").read_text() == "one"
    assert container_name in (first.folder / "containers").read_text()

    # A machine that shuts down stops its containers, and the node must still leave in order.
    docker("stop", container_name)
    eventually(lambda: not cloud.alive())
    assert "it was preempted" in cluster.roost("history").stdout
    eventually(lambda: docker("inspect", container_name, check=False).returncode)

    (code / "version").write_text("two")
    path = cluster.write("c.yaml", file)
    elsewhere = {"ROOST_HOME": str(cluster.folder / "other"), "ROOST_TOKEN": cluster.token}
    elsewhere["ROOST_ADDRESS"] = cluster.status()["address"]
    assert "run `roost apply` there" in cluster.roost("apply", path, env=elsewhere).stderr
    assert cluster.roost("apply", path).returncode == 0
    assert run(REPORT) == "65534 C.UTF-8 two two 600:65534"
    [second] = cloud.alive()
    cloud.boot.machines[second.id].spot_notice = True
    eventually(lambda: not cloud.alive())
    assert cluster.roost("down").returncode == 0
    assert not (cluster.state_dir / "file-mounts").exists()
