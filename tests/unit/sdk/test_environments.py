"""Tests that bad runtime environments are refused at once, and archives stay in their folder."""

import os
import pickle
import stat
import zipfile

import pytest

import roost
from roost.runtime_env import RuntimeEnv
from roost.sdk.runtime_env import archives
from tests.support.packages import tree, zip_of


@pytest.mark.parametrize(
    ("runtime_env", "error", "words"),
    [
        ({"conda": "base"}, NotImplementedError, "'conda'"),
        ({"workingdir": "."}, NotImplementedError, "did you mean 'working_dir'"),
        ({"working_dir": "absent"}, ValueError, "'absent', which does not exist"),
        ({"working_dir": __file__}, ValueError, "neither a folder nor a .zip"),
        ({"working_dir": "ftp://key:secret@host/a.zip"}, NotImplementedError, r"URI \(ftp://\) in"),
        ({"working_dir": "s3://key:secret@bucket/a.zip"}, ValueError, "takes no credentials"),
        ({"py_modules": "."}, TypeError, "must be a list"),
        ({"py_modules": [3]}, TypeError, "takes a path"),
        ({"pip": "absent.txt"}, ValueError, "absent.txt does not exist"),
        ({"pip": [1]}, TypeError, "holds 1"),
        ({"pip": {"pip_check": True}}, ValueError, "needs the key 'packages'"),
        ({"uv": {"packages": [], "pip_check": True}}, ValueError, "unknown key 'pip_check'"),
        ({"uv": {"packages": [], "uv_version": "==1"}}, NotImplementedError, "uv_version"),
        ({"pip": ["a"], "uv": ["a"]}, ValueError, "not both"),
        ({"excludes": "*.bin"}, TypeError, "list of str"),
        ({"env_vars": {"A": 1}}, TypeError, "'A'"),
        ({"config": {"setup_timeout_seconds": 0}}, ValueError, "above 0"),
        ({"config": {"log_files": []}}, NotImplementedError, "log_files"),
    ],
)
def test_a_bad_environment_is_refused_where_it_is_given(runtime_env, error, words):
    with pytest.raises(error, match=words):
        roost.remote(runtime_env=runtime_env)(os.getpid)


def test_a_requirements_file_is_read_at_once_and_travels_without_the_file(tmp_path):
    tree(
        tmp_path,
        {"a.txt": "\ufeffone \\\n --hash=x # why\n-r sub/b.txt", "sub/b.txt": "-r ../a.txt\ntwo"},
    )
    pickled = pickle.dumps(RuntimeEnv(pip=tmp_path / "a.txt", working_dir=tmp_path / "sub"))
    (tmp_path / "sub").rename(tmp_path / "gone")
    packages = pickle.loads(pickled)["pip"]["packages"]
    assert [line.split() for line in packages] == [["one", "--hash=x"], ["two"]]


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/out", "..\\out"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name):
    content = zip_of(tmp_path / "a.zip", {"fine": "", name: ""}).read_bytes()
    with pytest.raises(ValueError, match="outside its folder"):
        archives.unpack(content, tmp_path / "in", "it")
    assert os.listdir(tmp_path) == ["a.zip"]


def test_an_archive_cannot_hold_a_link(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    content = zip_of(tmp_path / "a.zip", {link: str(tmp_path), "link/out": ""}).read_bytes()
    with pytest.raises(ValueError, match="the link 'link'"):
        archives.unpack(content, tmp_path / "in", "it")


@pytest.mark.parametrize(
    ("stated_bytes", "error"),
    [(archives.MAX_BYTES + 1, archives.TooLarge), (10, zipfile.BadZipFile)],
)
def test_an_archive_cannot_expand_past_the_limit_or_what_it_states(tmp_path, stated_bytes, error):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(2**20))
        archive.getinfo("zeros").file_size = stated_bytes
    with pytest.raises(error):
        archives.unpack((tmp_path / "a.zip").read_bytes(), tmp_path / "in", "it")
    assert sum(path.stat().st_size for path in tmp_path.glob("in/*")) <= 10


def test_a_folder_past_the_limit_is_refused_without_being_read(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**36)
    with pytest.raises(archives.TooLarge, match=r"limit of 512 MiB \(sparse alone"):
        archives.within_limits(archives.walk(str(tmp_path), []), "it")


def test_the_same_content_packs_to_the_same_bytes(tmp_path):
    one, two = (
        tree(tmp_path / name, {"a/b.py": "x", ".rayignore": "broken\\\nc"}) for name in "12"
    )
    os.utime(one / "a/b.py", (0, 0))
    os.mkfifo(two / "pipe")
    (two / "c").touch()
    assert archives.pack(archives.walk(str(one), [])) == archives.pack(archives.walk(str(two), []))
