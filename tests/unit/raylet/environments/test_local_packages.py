"""Tests that a node notices a change to a local package, however a requirement names it."""

import pytest

from roost_raylet.environments.local_packages import fingerprint
from tests.support.packages import tree


@pytest.mark.parametrize(
    "word",
    [
        ".",
        "-e .",
        "--editable=./my code",
        "./my code[extra] ; os_name == 'posix'",
        "name[extra] @ file://{}/my%20code#egg=name",
        "-f '{}/my code'",
        "{}/my code/module.py --hash=sha256:0",
    ],
)
def test_a_change_shows_but_what_a_build_leaves_does_not(tmp_path, word):
    def taken():
        return fingerprint(["numpy>=1", word.format(tmp_path)], str(tmp_path), tmp_path / "cache")

    tree(tmp_path, {"my code/module.py": "old"})
    before = taken()
    tree(tmp_path / "my code", {"build/lib/module.py": "", "name.egg-info/PKG-INFO": ""})
    assert taken() == before
    tree(tmp_path, {"my code/module.py": "newer"})
    assert taken() != before


def test_requirements_that_name_no_file_are_the_same_in_every_folder(tmp_path):
    tree(tmp_path, {"datasets/today.csv": ""})
    words = ["datasets", "numpy>=1", "--no-index", "-i https://a.invalid/simple"]
    assert fingerprint(words, str(tmp_path), tmp_path) == fingerprint(words, "", tmp_path)
