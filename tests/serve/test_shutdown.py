"""Tests `serve.shutdown()` in a process that has joined no cluster."""

import pytest

import roost
from roost import serve
from roost.state_dir.folder import ADDRESS, TOKEN
from tests.serve.web import free_port


@pytest.fixture(autouse=True)
def state_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))
    monkeypatch.delenv(ADDRESS.variable, raising=False)
    return tmp_path


def test_with_no_cluster_it_starts_none():
    serve.shutdown()
    assert not roost.is_initialized()


def test_it_raises_if_the_cluster_of_the_state_dir_does_not_answer(state_dir, monkeypatch):
    monkeypatch.setattr("roost.sdk.driver.discovery._UNSUPERVISED_HEAD_TIMEOUT_S", 0)
    (state_dir / ADDRESS.file).write_text(f"127.0.0.1:{free_port()}")
    (state_dir / TOKEN.file).write_text("token")
    with pytest.raises(ConnectionError, match="gave no answer"):
        serve.shutdown()
    assert not roost.is_initialized()
