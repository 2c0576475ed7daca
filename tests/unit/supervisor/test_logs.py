"""Tests the bound on the services' log files."""

from roost.local_cluster import log_files, services
from roost.state_dir.folder import StateDir
from roost_cli.local.lifecycle import remove_logs
from roost_supervisor.logs import rotate


def test_a_large_log_keeps_its_last_whole_lines_and_its_writer_carries_on(tmp_path):
    state_dir = StateDir(tmp_path)
    logs = state_dir.folder("logs")
    (logs / "mine.log").write_text("x" * 100)
    (logs / "node-ended.log.1").write_text("old")
    with (logs / "head.log").open("ab", buffering=0) as writer:
        writer.write(b"first line\nsecond line\nthird\n")
        rotate(state_dir, max_bytes=10)
        writer.write(b"fourth\n")
        rotate(state_dir, max_bytes=10)
    found = {file.name: file.read_text() for file in logs.iterdir()}
    assert found == {"head.log": "fourth\n", "head.log.1": "third\n", "mine.log": "x" * 100}
    remove_logs(state_dir)
    assert [file.name for file in logs.iterdir()] == ["mine.log"]


def test_the_dashboards_log_is_bounded_and_removed_like_the_others(tmp_path):
    state_dir = StateDir(tmp_path)
    log = log_files.path_of(state_dir, services.DASHBOARD)
    log.write_text("a long line\n" * 10)
    rotate(state_dir, max_bytes=20)
    assert log.read_text() == ""
    remove_logs(state_dir)
    assert list(log.parent.iterdir()) == []
