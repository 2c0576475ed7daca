"""Tests which files of a launcher file's mounts are packed, and what is said about the others."""

import io
import json
import os
import tarfile

import pytest

from roost.config.launcher.setup import split_node_config
from roost.core.model.errors import InvalidInput
from roost.state_dir.folder import FILES_FOLDER, StateDir
from roost_cli.commands.check import check
from roost_cli.inputs import cluster_file, file_mounts
from roost_cli.inputs.source import ClusterSource


@pytest.fixture(autouse=True)
def in_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def write(tmp_path, names):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)


def source(tmp_path, text):
    (file := tmp_path / "cluster.yaml").write_text(f"provider: {{type: gcp}}\n{text}")
    return ClusterSource(file)


def pack(tmp_path, text, local=False):
    loaded = cluster_file.load(source(tmp_path, text))
    return file_mounts.pack(loaded, cluster_file.startable(loaded, local))


def files_of(archive):
    with tarfile.open(fileobj=io.BytesIO(archive.content)) as tar:
        return sorted(each.name for each in tar if each.isfile())


def test_patterns_are_rsyncs_and_filter_files_are_gits(tmp_path):
    write(tmp_path, "c/.git/a c/x/.git/a c/top c/x/top c/x/data/big c/a.log c/x/a.log c/x/keep.log")
    (tmp_path / "c/x/.ignore").write_text("# Logs\n*.log\n!keep.log\nbroken\\\n")
    os.mkfifo(tmp_path / "c/pipe")
    rules = "rsync_exclude: ['**/.git', /top, data/big, '']\nrsync_filter: [.ignore]"
    assert files_of(pack(tmp_path, f"file_mounts: {{/code: c}}\n{rules}")) == [
        "0/a.log",
        "0/x/.ignore",
        "0/x/keep.log",
        "0/x/top",
    ]


def test_a_missing_synced_file_is_skipped_with_a_warning(tmp_path, capsys):
    write(tmp_path, "there")
    archive = pack(tmp_path, "cluster_synced_files: [~/missing, ~/there]")
    _, setup = split_node_config(archive.spec.types["ray_worker_small"].node_config_json)
    assert (files_of(archive), setup.files.targets) == (["0/there"], ("~/there",))
    assert "cluster_synced_files[0] is ~/missing" in capsys.readouterr().err


def test_only_new_content_or_modes_make_a_new_spec(tmp_path):
    write(tmp_path, "c/a")
    text = "file_mounts: {/code: c}"
    first = pack(tmp_path, text).spec
    os.utime(tmp_path / "c/a", (1, 1))
    assert pack(tmp_path, text).spec == first
    (tmp_path / "c/a").chmod(0o700)
    assert pack(tmp_path, text).spec != first


@pytest.mark.parametrize(
    ("path", "words"), [("missing", "there is no file or folder"), ("huge", "limit of 512 MiB")]
)
def test_a_bad_path_is_an_error_with_its_line_unless_rehearsing(tmp_path, capsys, path, words):
    with open(tmp_path / "huge", "wb") as sparse:
        sparse.truncate(2**40)
    text = f"file_mounts:\n  /data: {path}"
    assert check(source(tmp_path, text), json=True) == 1
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert finding["line"] == 3 and "file_mounts./data" in finding["message"]
    assert words in finding["message"]
    with pytest.raises(InvalidInput, match="cannot be used"):
        pack(tmp_path, text)
    assert pack(tmp_path, text, local=True).content == b""


def test_only_the_latest_archives_are_kept(tmp_path):
    state_dir = StateDir(tmp_path / "state")
    for number in range(5):
        file_mounts.MountArchive(None, b"%d" % number).store(state_dir)
        for each in (state_dir.path / FILES_FOLDER).iterdir():
            os.utime(each, (0, int(each.read_text())))
    file_mounts.remove_old_archives(state_dir)
    assert {each.read_text() for each in (state_dir.path / FILES_FOLDER).iterdir()} == set("234")
