"""Tests a node's bootstrap against a real kit server: tickets, files, and why it gives up."""

import ast
import hashlib
import inspect
import sys
from pathlib import PurePosixPath

import pytest

from roost.core.model.spec import NodeType
from roost.core.model.states import InstanceState
from roost.internal.causes_pb2 import Cause
from roost.kit import bootstrap as program
from roost.kit.script import failure_cause
from roost.state_dir.folder import ADDRESS, FILES_FOLDER, KIT_ADDRESS, TOKEN, StateDir
from roost.system.errors import Unavailable
from roost_autoscaler.kits import server
from roost_autoscaler.providers.interface import LaunchRequest
from roost_autoscaler.providers.join_config import load_join_config
from tests.support.certificates import Authority
from tests.support.packages import tree
from tests.support.providers.kits import bootstrap, launching, serving_kits

SECRET = "a-token-that-stays-secret"


@pytest.fixture
def state_dir(tmp_path, monkeypatch):
    state_dir = StateDir(tmp_path / "head")
    monkeypatch.setenv("ROOST_HOME", str(state_dir.path))
    state_dir.store(TOKEN, SECRET)
    state_dir.store(ADDRESS, "127.0.0.1:1")
    (tmp_path / "python3").symlink_to(sys.executable)
    return state_dir


async def ticket(state_dir, id="w-1", launched_ms=0):
    launch = LaunchRequest(id, NodeType("w"), id, launched_ms=launched_ms)
    return (await load_join_config(state_dir)).ticket_environment(launch)


def redeem(folder, variables):
    return bootstrap("redeem", folder / "secrets", python_folder=folder, **variables)


def code_of(done):
    assert done.returncode == 1 and SECRET not in done.stderr
    return failure_cause(done.stderr).code


@pytest.mark.parametrize("tls", [False, True])
async def test_a_ticket_gives_the_secrets_once(state_dir, tmp_path, redis_url, monkeypatch, tls):
    if tls:
        issued = Authority(tmp_path).issue("roost", "DNS:roost")
        issued.ca.write_text(issued.ca.read_text() + issued.key.read_text())
        for name, value in issued.env.items():
            monkeypatch.setenv(name, value)
    with serving_kits(state_dir, redis_url, lambda: launching("w-1")):
        variables = await ticket(state_dir)
        assert SECRET not in str(variables) and "PRIVATE" not in str(variables)
        assert redeem(tmp_path, variables).returncode == 0
    files = list((tmp_path / "secrets").iterdir())
    secrets = (await load_join_config(state_dir)).secrets
    assert {file.name: file.read_bytes() for file in files} == secrets
    assert (len(files), {file.stat().st_mode & 0o777 for file in files}) == (1 + 3 * tls, {0o600})
    # The next autoscaler has the same port, and knows that the ticket is spent.
    with serving_kits(state_dir, redis_url, lambda: launching("w-1")):
        again = redeem(tmp_path, variables)
    assert code_of(again) == Cause.TICKET_SPENT
    assert variables["ROOST_TICKET"].partition(":")[2] not in again.stderr


async def test_a_ticket_is_only_for_its_own_launch_while_that_lasts(state_dir, tmp_path, redis_url):
    state = launching("w-1", "w-2", "late-1")
    state.instances.live["late-1"].state = InstanceState.STOPPING
    with serving_kits(state_dir, redis_url, lambda: state):
        own = await ticket(state_dir)
        for variables in (
            own | {"ROOST_TICKET": own["ROOST_TICKET"].replace("w-1", "w-2")},
            await ticket(state_dir, launched_ms=1),
            await ticket(state_dir, "late-1"),
            await ticket(state_dir, "ended-1"),
        ):
            assert code_of(redeem(tmp_path, variables)) == Cause.TICKET_EXPIRED
        assert not (tmp_path / "secrets").exists()
        assert redeem(tmp_path, own).returncode == 0


async def test_a_ticket_survives_a_time_with_no_leader_and_a_lost_reply(
    state_dir, tmp_path, redis_url, monkeypatch
):
    tries, answer = [], server._SignedRequest.answer

    def state():
        tries.append(None)
        if len(tries) == 1:
            raise Unavailable("no GCS leads")
        return launching("w-1")

    def cut_short(*arguments):
        response = answer(*arguments)
        if len(tries) == 2:
            response.body = b""
        return response

    monkeypatch.setattr(server._SignedRequest, "answer", cut_short)
    with serving_kits(state_dir, redis_url, state):
        assert redeem(tmp_path, await ticket(state_dir)).returncode == 0
    assert (len(tries), (tmp_path / "secrets/token").read_text()) == (3, SECRET)


async def test_only_this_clusters_answers_are_taken(state_dir, tmp_path, redis_url, monkeypatch):
    answer = server._SignedRequest.answer
    monkeypatch.setattr(server._SignedRequest, "answer", lambda r, _, body: answer(r, "x", body))
    with serving_kits(state_dir, redis_url, lambda: launching("w-1")):
        done = redeem(tmp_path, await ticket(state_dir) | {"ROOST_KIT_PATIENCE_S": "0"})
    assert code_of(done) == Cause.KIT_FAILED
    assert "not from this cluster" in done.stderr and state_dir.stored(KIT_ADDRESS) in done.stderr
    assert not (tmp_path / "secrets").exists()


async def test_a_file_needs_the_token_and_must_have_its_hash(state_dir, tmp_path):
    right, wrong = (hashlib.sha256(each).hexdigest() for each in (b"content", b"other"))
    tree(state_dir.folder(FILES_FOLDER), {right: "content", wrong: "content"})
    with serving_kits(state_dir):
        own = (await load_join_config(state_dir)).environment(PurePosixPath(state_dir.path))

        def fetch(name, **more):
            return bootstrap("fetch", name, tmp_path / "got", python_folder=tmp_path, **own, **more)

        assert "not this cluster's" in fetch(right, ROOST_TOKEN="another").stderr
        assert "no longer has" in fetch("../token").stderr
        assert code_of(fetch(wrong, ROOST_KIT_PATIENCE_S="0")) == Cause.KIT_FAILED
        assert fetch(right).returncode == 0
    assert (tmp_path / "got").read_text() == "content"


async def test_a_full_disk_is_not_blamed_on_the_autoscaler(state_dir, tmp_path):
    content = "x" * 100_000
    sha256 = hashlib.sha256(content.encode()).hexdigest()
    tree(state_dir.folder(FILES_FOLDER), {sha256: content})
    tree(tmp_path, {"python": f'#!/bin/sh\nulimit -f 1; exec {sys.executable} -B "$@"'})
    (tmp_path / "python").chmod(0o755)
    with serving_kits(state_dir):
        own = (await load_join_config(state_dir)).environment(PurePosixPath(state_dir.path))
        done = bootstrap("fetch", sha256, tmp_path / "got", python_folder=tmp_path, **own)
    assert failure_cause(done.stderr).text.startswith("it cannot store a file: ")


async def test_a_python_that_is_not_the_heads_is_refused_before_any_kit(state_dir, tmp_path):
    with serving_kits(state_dir, head="Roost 1 (protocol 2) on Python 3.99"):
        own = (await load_join_config(state_dir)).environment(PurePosixPath(state_dir.path))
        done = bootstrap("start", tmp_path, "roost_raylet", python_folder=tmp_path, **own)
    assert code_of(done) == Cause.PYTHON_DIFFERS and "Python 3.99" in done.stderr


def test_no_python_or_too_old_a_one_is_named(tmp_path):
    def start():
        return bootstrap("start", tmp_path, "roost_raylet", python_folder=tmp_path)

    assert code_of(start()) == Cause.NO_PYTHON
    tree(tmp_path, {"python": "#!/bin/sh\necho 2.7", "python3": "#!/bin/sh\necho 3.10"})
    for name in ("python", "python3"):
        (tmp_path / name).chmod(0o755)
    cause = failure_cause(start().stderr)
    assert cause.code == Cause.PYTHON_TOO_OLD
    assert cause.text == f"{tmp_path}/python3 is 3.10. Use an image with Python 3.11 or later"


def test_the_bootstrap_has_only_the_syntax_and_the_modules_of_a_bare_old_python():
    tree = ast.parse(inspect.getsource(program), feature_version=(3, 6))
    imports = [each for each in ast.walk(tree) if isinstance(each, ast.Import | ast.ImportFrom)]
    names = {getattr(each, "module", each.names[0].name).partition(".")[0] for each in imports}
    assert names <= sys.stdlib_module_names
