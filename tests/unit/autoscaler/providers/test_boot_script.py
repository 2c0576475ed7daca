"""Tests the clouds' boot script by running it, with stand-ins for python3 and for the machine."""

import contextlib
import getpass
import gzip
import random
import shutil

import pytest

from roost.config.launcher.setup import Setup
from roost.core.model.spec import ClusterSpec, NodeType
from roost_autoscaler.providers.cloud.boot_script import boot_failure, boot_script
from roost_autoscaler.providers.ec2.user_data import HOOKS, MAX_BYTES, user_data
from roost_autoscaler.providers.gce import scripts as gce
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig
from tests.support.cloud_machine import Machine, scripts_of
from tests.support.waiting import wait_until

AWKWARD = """it's "$(touch $HOME/ran)" `a` \\ é !x ${HOME}\nEOF"""
LAUNCH = LaunchRequest("w-1", NodeType(AWKWARD), "w-1")
JOIN_CONFIG = JoinConfig("127.0.0.1:1", {"token": b"s3cret\n\xff", "ca.pem": b"pem"})
# Passes the script's test for Roost, and then does what follows in place of a raylet.
AS_RAYLET = '[ "$2" = -c ] && exit\n'

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing")


def script_for(commands, user, hooks, timeout_s=600):
    named = tuple((f"setup_commands[{index}]", each) for index, each in enumerate(commands))
    spec = ClusterSpec("c", "head", (NodeType("head"),), launch_timeout_ms=timeout_s * 1000)
    return boot_script(LAUNCH, JOIN_CONFIG, Setup(user, named), spec, hooks)


def data_for(*commands, user="", theirs=b"", timeout_s=600):
    return user_data(script_for(commands, user, HOOKS, timeout_s), theirs)


def gce_scripts(*commands, user="", own=None):
    """Return a Compute Engine machine's startup and shutdown scripts."""
    script = script_for(commands, user, gce.hooks(own or {}, "http://127.0.0.1:1", 0))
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


def test_the_raylet_gets_its_words_and_secrets_unchanged_and_its_exit_powers_off(boot):
    raylet = r"""printf '%s\0' "$ROOST_HOME" "$ROOST_TLS_CA" "$@" >words"""
    raylet += "; echo error: no head; exit 2"
    machine = boot(data_for(user=getpass.getuser()), AS_RAYLET + raylet)
    state_dir, ca, *words = (machine.folder / "words").read_text().split("\0")
    assert words[2:-3] == ["roost_raylet", *JOIN_CONFIG.arguments(LAUNCH)]
    token = machine.folder / state_dir / "token"
    assert (token.read_bytes(), token.stat().st_mode & 0o777) == (b"s3cret\n\xff", 0o600)
    assert ca == f"{state_dir}/ca.pem"
    assert (machine.folder / "user").read_text().strip() == getpass.getuser()
    assert (machine.folder / "logind").read_text().split() == ["enable-linger", getpass.getuser()]
    assert not (machine.folder / "ran").exists() and "s3cret" not in machine.console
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
            "",
            "setup_commands[0] exited with status 7",
        ),
        (data_for("unbalanced '"), "", "setup_commands[0] exited with status 2"),
        (
            data_for("while :; do sleep 1; done", timeout_s=1),
            "",
            "setup_commands[0] ran past provider.launch_timeout_s",
        ),
        (data_for(user="nobody-at-all"), "", "the image has no user nobody-at-all"),
        (data_for(), "exit 1", "Roost is not installed for the python3 of"),
    ],
    ids=["fails", "syntax", "hangs", "no user", "no roost"],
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
    assert boot_failure(machine.console) == "the raylet exited with status 15"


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


def test_on_gce_the_ssh_user_is_made_as_under_ray(boot):
    folder = boot(gce_scripts(user="nobody-at-all")[0]).folder
    assert (folder / "useradd").read_text().split()[-1] == "nobody-at-all"
    assert "google-sudoers nobody-at-all" in (folder / "usermod").read_text()


def test_own_mime_parts_are_kept():
    theirs = (
        b'Content-Type: multipart/mixed; boundary="b"\nMIME-Version: 1.0\n\n'
        b"--b\nContent-Type: text/x-shellscript\n\n#!/bin/sh\necho \xc3\xa9\n--b--\n"
    )
    assert scripts_of(data_for(theirs=theirs)) == ["#!/bin/sh\necho é".encode(), data_for()]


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
