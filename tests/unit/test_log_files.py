"""The bound on the services' log files."""

from roost.local_cluster import log_files
from roost.state_dir.folder import StateDir


def test_a_large_log_keeps_its_last_whole_lines_and_its_writer_carries_on(tmp_path):
    state_dir = StateDir(tmp_path)
    logs = state_dir.folder("logs")
    (logs / "mine.log").write_text("x" * 100)
    (logs / "node-ended.log.1").write_text("old")
    with (logs / "head.log").open("ab", buffering=0) as writer:
        writer.write(b"first line\nsecond line\nthird\n")
        log_files.rotate(state_dir, max_bytes=10)
        writer.write(b"fourth\n")
        log_files.rotate(state_dir, max_bytes=10)
    found = {file.name: file.read_text() for file in logs.iterdir()}
    assert found == {"head.log": "fourth\n", "head.log.1": "third\n", "mine.log": "x" * 100}
    log_files.remove(state_dir)
    assert [file.name for file in logs.iterdir()] == ["mine.log"]
