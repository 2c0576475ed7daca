"""Tests the clouds' boot script by running it, with stand-ins for python3 and for the machine."""

import contextlib
import getpass
import gzip
import hashlib
import json
import random
import shutil
from pathlib import Path

import psutil
import pytest

from roost.config.launcher.setup import Setup, split_node_config
from roost.core.model.spec import ClusterSpec, NodeType
from roost.internal.causes_pb2 import Cause
from roost_autoscaler.providers.cloud.boot_script import boot_script, ended_itself
from roost_autoscaler.providers.ec2.user_data import HOOKS, MAX_BYTES, user_data
from roost_autoscaler.providers.gce import scripts as gce
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig
from roost_cli.inputs import cluster_file, file_mounts
from roost_cli.inputs.source import ClusterSource
from tests.support.providers.cloud_machine import Machine, scripts_of
from tests.support.waiting import wait_until

AWKWARD = """it's "$(touch $HOME/ran)" `a` \\ é !x ${HOME}\nEOF"""
LAUNCH = LaunchRequest("w-1", NodeType(AWKWARD), "w-1")
JOIN_CONFIG = JoinConfig("127.0.0.1:1", {"token": b"s3cret", "ca.pem": b"pem"})
# Stands in for Python, and so for the bootstrap. What follows it is run in place of a raylet.
AS_RAYLET = """[ "$1" = -S ] && echo 3.11 && exit
case $3 in
redeem) mkdir "$4" && echo "$ROOST_TICKET" >"$4/ticket"; exit ;;
fetch) cp "$HOME/../$4" "$5"; exit ;;
esac
"""
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing")


def script_for(commands, user="", hooks=HOOKS, timeout_s=600):
    named = tuple((f"setup_commands[{index}]", each) for index, each in enumerate(commands))
    spec = ClusterSpec("c", "head", (NodeType("head"),), launch_timeout_ms=timeout_s * 1000)
    return boot_script(LAUNCH, JOIN_CONFIG, Setup(user, named), spec, hooks)


def data_of_file(tmp_path, worker=None, **top):
    """Return the user data for a cluster file's worker, with its files packed as `up` would."""
    worker = {"node_config": {"InstanceType": "m5.large"}} | (worker or {})
    types = {"ray.head.default": {"resources": {"CPU": 0}}, "w": worker}
    file = tmp_path / "cluster.yaml"
    file.write_text(json.dumps({"provider": {"type": "aws"}, "available_node_types": types} | top))
    loaded = cluster_file.load(ClusterSource(file))
    spec, content = file_mounts.pack(loaded, loaded.cluster().spec)
    (tmp_path / hashlib.sha256(content).hexdigest()).write_bytes(content)
    launch, (_, setup) = (
        LAUNCH._replace(node_type=spec.types["w"]),
        split_node_config(spec.types["w"].node_config_json),
    )
    return user_data(boot_script(launch, JOIN_CONFIG, setup, spec, HOOKS), b"")


def boot_failure(output):
    return ended_itself("m", output, "Look").detail.removeprefix("m ended itself: ")


def data_for(*commands, user="", theirs=b"", timeout_s=600):
    return user_data(script_for(commands, user, HOOKS, timeout_s), theirs)


def gce_scripts(*commands, user="", own=None, timeout_s=600):
    """Return a Compute Engine machine's startup and shutdown scripts."""
    script = script_for(commands, user, gce.hooks(own or {}, "http://127.0.0.1:1", 0), timeout_s)
    metadata = gce.script_metadata(own or {}, script)
    return metadata["startup-script"].encode(), metadata["shutdown-script"]


@pytest.fixture
def boot(tmp_path):
    with contextlib.ExitStack() as stack:

        def boot(content, python=AS_RAYLET, wait=True, **options):
            machine = Machine(tmp_path / "machine", content, python, **options)
            stack.callback(machine.pull_the_plug)
            if wait:
                machine.process.wait(60)
                assert machine.powered_off, machine.console
            return machine

        yield boot


def test_the_raylet_gets_its_words_unchanged_and_its_exit_powers_off(boot):
    raylet = r"""printf '%s\0' "$ROOST_HOME" "$ROOST_TLS_CA" "$ROOST_TICKET" "$@" >words"""
    raylet += "; echo error: no head; exit 2"
    content = data_for(user=getpass.getuser())
    machine = boot(content, AS_RAYLET + raylet)
    state_dir, ca, ticket, *words = (machine.folder / "words").read_text().split("\0")
    assert words[4:-3] == ["roost_raylet", *JOIN_CONFIG.arguments(LAUNCH)]
    assert (ca, ticket) == (f"{state_dir}/ca.pem", "")
    redeemed = (machine.folder / state_dir / "ticket").read_text().strip()
    assert redeemed == JOIN_CONFIG.ticket_environment(LAUNCH)["ROOST_TICKET"]
    assert not any(secret in scripts_of(content)[0] for secret in (b"s3cret", b"czNjcmV0"))
    assert (machine.folder / "user").read_text().strip() == getpass.getuser()
    assert (machine.folder / "logind").read_text().split() == ["enable-linger", getpass.getuser()]
    assert not (machine.folder / "ran").exists() and redeemed not in machine.console
    assert boot_failure(machine.console).startswith("the raylet exited with status 2: no head. If")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_own_user_data_runs_first_and_each_command_sees_what_the_last_set_up(boot, compress):
    commands = ("echo 'export A=é' >> ~/.bashrc; cd /", "cat <<EOF >>order\n$A '#1'\nEOF")
    theirs = compress("#!/bin/bash\necho ownü >order".encode())
    machine = boot(data_for(*commands, theirs=theirs))
    assert (machine.folder / "order").read_text() == "ownü\né '#1'\n"


@pytest.mark.parametrize(
    ("content", "python", "words"),
    [
        (
            data_for("echo error: hush; exit 7", "true"),
            AS_RAYLET,
            "setup_commands[0] exited with status 7",
        ),
        (data_for("unbalanced '"), AS_RAYLET, "setup_commands[0] exited with status 2"),
        (
            data_for("while :; do sleep 1; done", timeout_s=1),
            AS_RAYLET,
            "setup_commands[0] ran past provider.launch_timeout_s",
        ),
        (data_for(user="nobody-at-all"), AS_RAYLET, "the image has no user nobody-at-all"),
    ],
    ids=["fails", "syntax", "hangs", "no user"],
)
def test_a_failed_set_up_powers_off_and_says_why(boot, content, python, words):
    console = boot(content, python).console
    assert boot_failure(console).startswith(words) and "hush" not in boot_failure(console)
    assert "starting the raylet" not in console


@needs_curl
@pytest.mark.parametrize("content", [data_for(), gce_scripts()[0]], ids=["ec2", "gce"])
def test_a_spot_notice_sends_the_raylet_sigterm(boot, content):
    raylet = "trap 'exit 15' TERM; : >up; while :; do sleep 1; done"
    machine = boot(content, AS_RAYLET + raylet, wait=False)
    wait_until((machine.folder / "up").exists)
    machine.spot_notice = True
    wait_until(lambda: machine.powered_off)
    assert boot_failure(machine.console) == "the raylet exited with status 15. Look"


@needs_curl
def test_on_gce_a_shutdown_waits_for_the_raylet_to_leave_and_runs_the_users_script(boot):
    startup, shutdown = gce_scripts(own={"shutdown-script": "#!/bin/bash\n: >theirs"})
    raylet = "trap 'sleep 1; : >left; exit' TERM; : >up; while :; do sleep 1; done"
    machine = boot(startup, AS_RAYLET + raylet, wait=False)
    wait_until((machine.folder / "up").exists)
    machine.spawn(shutdown).wait(60)
    assert (machine.folder / "left").exists() and (machine.folder / "theirs").exists()


@needs_curl
@pytest.mark.parametrize("has_account", [False, True])
def test_on_gce_a_machine_leaves_its_reason_and_deletes_itself_if_it_can(boot, has_account):
    startup, _ = gce_scripts("echo error: hush; cat own", own={"startup-script": "echo 'a b' >own"})
    known = {"zone": "projects/1/zones/z", "name": "n"}
    if has_account:
        known["service-accounts/default/token"] = '{"access_token":"t0ken","expires_in":9}'
    machine = boot(startup, AS_RAYLET + "echo error: no head; exit 2", gce_metadata=known)
    report = machine.gce_metadata[f"guest-attributes/{gce.STOPPED_ATTRIBUTE}"]
    assert boot_failure(report).startswith("the raylet exited with status 2: no head. If")
    assert "hush" not in report and "a b" in machine.console and "t0ken" not in machine.console
    deletion = ("/compute/v1/projects/1/zones/z/instances/n", "Bearer t0ken")
    assert machine.deletions == [deletion] * has_account


def test_on_gce_a_reboot_during_the_set_up_starts_it_again_without_the_spent_ticket(boot):
    startup, _ = gce_scripts("[ -e rebooted ] || { : >rebooting; exit 143; }")
    systemctl = '[ -e "$HOME/rebooting" ] && echo 9 reboot.target start waiting'
    machine = boot(startup, AS_RAYLET + "exit 4", wait=False, tools={"systemctl": systemctl})
    machine.process.wait(60)
    assert not machine.powered_off and not machine.gce_metadata
    (machine.folder / "rebooting").rename(machine.folder / "rebooted")
    # The stand-in fails a second `redeem`, as its folder is there.
    machine.spawn(startup).wait(60)
    assert machine.powered_off and "the raylet exited with status 4" in machine.console


def test_on_gce_a_reboot_that_stops_the_script_after_systemd_is_no_power_off(boot):
    startup, shutdown = gce_scripts(": >up; while :; do sleep 1; done")
    systemctl = '[ ! -e "$HOME/systemd-gone" ] && echo 9 reboot.target start waiting'
    machine = boot(startup, wait=False, tools={"systemctl": systemctl})
    wait_until((machine.folder / "up").exists)
    machine.spawn(shutdown).wait(60)
    (machine.folder / "systemd-gone").touch()
    [script] = psutil.Process(machine.process.pid).children()
    script.terminate()
    machine.process.wait(60)
    assert not machine.powered_off


@pytest.mark.parametrize(
    ("written", "asked", "is_signed"),
    [
        ("gs://b/a b#.sh", "https://storage.googleapis.com/b/a%20b%23.sh", True),
        ("https://storage.cloud.google.com/b/a", "https://storage.googleapis.com/b/a", True),
        ("http://b.storage.googleapis.com/a", "https://storage.googleapis.com/b/a", True),
        ("https://example.invalid/a?$(b)", "https://example.invalid/a?$(b)", False),
    ],
)
def test_on_gce_a_startup_script_url_runs_once_before_the_set_up(boot, written, asked, is_signed):
    own = {"startup-script": "echo first >order; exit 1", "startup-script-url": written}
    curl = """case $* in
    */token) echo '{"access_token": "t0ken"}' ;;
    *--url*) echo "$* $(cat)" >>asked; echo 'echo second >>order' >roost-node.startup ;;
    esac"""
    folder = boot(gce_scripts("echo third >>order", own=own)[0], tools={"curl": curl}).folder
    assert (folder / "order").read_text().split() == ["first", "second", "third"]
    header = "-H @- Authorization: Bearer t0ken" * is_signed
    assert (folder / "asked").read_text().endswith(f"--url {asked} {header}\n")
    assert gce.script_metadata(own, "")["startup-script-url"] == ""


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"startup-script": "while :; do sleep 1; done"}, "metadata's startup-script ran past"),
        ({"startup-script-url": "gs://b/a"}, "cannot download metadata's startup-script-url"),
    ],
)
def test_on_gce_an_own_script_that_hangs_or_is_missing_ends_the_machine(boot, own, words):
    machine = boot(gce_scripts(own=own, timeout_s=1)[0], tools={"curl": "exit 22"})
    assert boot_failure(machine.console).startswith(words)


def test_on_gce_the_ssh_user_is_made_as_under_ray(boot):
    folder = boot(gce_scripts(user="nobody-at-all")[0]).folder
    assert (folder / "useradd").read_text().split()[-1] == "nobody-at-all"
    assert "google-sudoers nobody-at-all" in (folder / "usermod").read_text()


@needs_curl
def test_a_machine_that_cannot_get_roost_gives_the_bootstraps_cause(boot):
    machine = boot(gce_scripts()[0], "echo 3.5")
    report = machine.gce_metadata[f"guest-attributes/{gce.STOPPED_ATTRIBUTE}"]
    for output in (machine.console, report):
        assert ended_itself("m", output, "").cause.code == Cause.PYTHON_TOO_OLD


def test_file_mounts_are_there_before_the_first_command_as_rsync_leaves_them(boot, tmp_path):
    code, home = tmp_path / "code", tmp_path / "machine"
    (code / "empty").mkdir(parents=True)
    (code / "link").symlink_to("/nowhere")
    for name, mode in (("run", 0o755), (".key", 0o600), (AWKWARD.replace("/", ""), 0o644)):
        (code / name).write_text(name)
        (code / name).chmod(mode)
    (there := tmp_path / "there").mkdir(0o711)
    (there / "kept").touch()
    mounts = {"~/a b/new": code, there: code, "renamed": code / "run", "~/keys/": code / ".key"}
    mounts[f"{there}/empty"] = code / ".key"
    mounts = {str(target): str(source) for target, source in mounts.items()}
    boot(data_of_file(tmp_path, file_mounts=mounts, initialization_commands=["cp renamed seen"]))

    def listed(folder):
        return {each.name: each.lstat().st_mode for each in folder.iterdir()}

    assert listed(home / "a b/new") == listed(code)
    assert listed(there).keys() == listed(code).keys() | {"kept"}
    assert (there.stat().st_mode & 0o777, (there / "empty/.key").read_text()) == (0o711, ".key")
    assert (home / "seen").read_text() == "run"
    assert listed(home / "keys") == {".key": 0o100600}
    # A zip file, and so a wheel, cannot hold a file from before 1980.
    assert (home / "renamed").stat().st_mtime > 10**9


@pytest.mark.parametrize("target", ["/code", "/a//b/./code", "."])
def test_with_a_container_files_of_any_path_are_staged_as_under_ray(boot, tmp_path, target):
    (code := tmp_path / "code").mkdir()
    (code / "file").write_text("staged")
    first = [f"cp ray_tmp_mount/default/{target}/file seen; false"]
    top = {"docker": {"image": "any"}, "file_mounts": {target: str(code)}}
    machine = boot(data_of_file(tmp_path, initialization_commands=first, **top))
    assert (machine.folder / "seen").read_text() == "staged"


@pytest.mark.parametrize(
    ("docker", "instance_type", "has", "lacks"),
    [
        (
            {},
            "m5.large",
            ["pull --quiet own", "--shm-size=", "-v /a:/b --cap-add=X own"],
            ["--gpus"],
        ),
        ({"pull_before_run": False}, "g5.xlarge", ["image inspect own", "--gpus=all"], ["pull"]),
        (
            {"run_options": ["--gpus 1", "--shm-size=1g"]},
            "g5.xlarge",
            ["--net=host --gpus 1 --shm-size=1g --cap-add=X own"],
            ["--gpus=all"],
        ),
    ],
)
def test_the_container_starts_as_under_ray(boot, tmp_path, docker, instance_type, has, lacks):
    general = {"image": "any", "worker_image": "workers", "container_name": "ray"}
    general |= {"run_options": ["-v $A:/b"], "worker_run_options": ["--cap-add=X"]}
    worker = {"docker": {"worker_image": "own"} | docker}
    worker["node_config"] = {"InstanceType": instance_type}
    first = ["echo A=/a >>~/.bashrc"]
    content = data_of_file(tmp_path, worker, docker=general, initialization_commands=first)
    machine = boot(content, tools={"docker": 'echo "$@" >>"$HOME/calls"; [ "$1" != run ]'})
    calls = (machine.folder / "calls").read_text()
    assert all(words in calls for words in has) and not any(words in calls for words in lacks)
    assert boot_failure(machine.console).startswith("`docker run` exited with status 1. Check")


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_an_example_runs_no_command_that_a_stock_image_could_lack(name):
    file = Path(__file__).parents[4] / "deploy" / "examples" / name
    spec = cluster_file.load(ClusterSource(file)).cluster().spec
    workers = [each for each in spec.types.values() if each.name != "head"]
    assert {split_node_config(each.node_config_json)[1].commands for each in workers} == {()}


def test_own_mime_parts_are_kept():
    theirs = (
        b'Content-Type: multipart/mixed; boundary="b"\nMIME-Version: 1.0\n\n'
        b"--b\nContent-Type: text/x-shellscript\n\n#!/bin/sh\necho \xc3\xa9\n--b--\n"
    )
    assert scripts_of(data_for(theirs=theirs)) == [
        "#!/bin/sh\necho é".encode(),
        script_for(()).encode(),
    ]


def test_it_is_compressed_to_fit_and_is_the_same_each_time():
    content = data_for(long := "echo again; " * 5000, theirs=b"#cloud-config\n")
    assert len(content) <= MAX_BYTES and long.encode() in scripts_of(content)[0]
    assert content == data_for(long, theirs=b"#cloud-config\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [(random.Random(0).randbytes(MAX_BYTES).hex(), "EC2 allows 16,384"), (None, "is not text")],
    ids=["too large", "not text"],
)
def test_what_cannot_be_sent_is_refused(command, cause):
    with pytest.raises(ProviderError, match=cause):
        data_for(command)
