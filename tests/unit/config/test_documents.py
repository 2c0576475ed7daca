"""Tests that a file reads the same however it was saved, and that a runaway one is refused."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roost.config.documents import MAX_BYTES, MAX_DEPTH, parse_documents
from roost.config.errors import Unreadable
from roost.config.files.cluster import read_cluster, read_clusters, read_clusters_file

CLEAN = """\
cluster_name: café 🐦
max_workers: 1000
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  small:
    resources: {CPU: 4, GPU: 0.5}
    max_workers: 3
    suspend: true
  large:
    resources: {CPU: 4, GPU: 0.5}
    max_workers: 5
"""
AS_DATA = {
    "cluster_name": "café 🐦",
    "max_workers": 1000,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "small": {"resources": {"CPU": 4, "GPU": 0.5}, "max_workers": 3, "suspend": True},
        "large": {"resources": {"CPU": 4, "GPU": 0.5}, "max_workers": 5},
    },
}
MERGED = CLEAN.replace("  small:\n", "  small: &small\n").partition("  large:")[0] + (
    "  large:\n    max_workers: 5\n    <<: [{suspend: false}, *small]\n"
)
SAVED = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16-unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "bom-below-a-new-line": f"# added\n\ufeff{CLEAN}".encode(),
    "zero-width-space": f"\u200b{CLEAN}".encode(),
    "idle-tabs": f"\t# note\n{CLEAN}".replace("  large", " \t\r\n  large").encode(),
    "json": json.dumps(AS_DATA).encode(),
    "json-tabs": json.dumps(AS_DATA, indent="\t").encode(),
    "json-compact": json.dumps(AS_DATA, separators=(",", ":")).encode(),
    "quoted": CLEAN.replace("4", '"4"').replace("0.5", "'0.5'").replace("true", '"true"').encode(),
    "yaml-1.1": CLEAN.replace("true", "Yes").replace("1000", "1_000").encode(),
    "whole-floats": CLEAN.replace("3\n", "3.0\n").replace("1000", "1e3").encode(),
    "empty": (CLEAN + "    labels:\n    price: ~\n    hosts: ''\nprovider: null\n").encode(),
    "markers": f"---\n{CLEAN}...\n---\n# nothing\n".encode(),
    "merge-keys": MERGED.encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_reads_as_the_clean_file_does(form):
    clean = read_cluster(CLEAN.encode(), "c.yaml").spec
    (cluster,), findings = read_clusters(SAVED[form], "c.yaml")
    assert (cluster.spec.name, cluster.spec, findings) == ("café 🐦", clean, [])


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (b"a: 1\nb: [1, 2\nc: 3\n", 3, "not valid YAML.*starts on line 2"),
        (b"a:\n\tb: 1\n", 2, "a tab"),
        ("a:\u00a01\nb: 2\n".encode(), 2, "line 1 has a no-break space"),
        (b"a: 1\nb: 2\na: 3\n", 3, "key a is given twice: also on line 1"),
        (b'{"a": 1,\n "a": 2}', 2, "given twice"),
        (b"a: 1\nb: {maxReplicas: 1,000}", 2, "between thousands: leave it out, as in 1000$"),
        (b"a: 1\nb: {count: 1,000,000}", 2, "between thousands"),
        (b"a: 1\nb: {price: 0,526}", 2, r"decimal comma before 526: write 0\.526$"),
        (b"a: 1\nb: {memory: 1,5Gi}", 2, r"write 1\.5Gi$"),
        (b"a: 1\nb: *missing\n", 2, "&missing"),
        (b"a: &loop\n  b: *loop\n", 2, "&loop"),
        (b"a:\n  <<: 3\n", 2, "merges a mapping"),
        (b"a: 1\n[1]: 2\n", 2, "a key must be"),
        (b"a: 1\nb: !!python/name:os.system\n", 2, "YAML tag"),
        (b"a: 1\nb: caf\xe9\n", 2, "not UTF-8"),
        (b"a: |\n  x # caf\xe9\n", 2, "not UTF-8"),
        (codecs.BOM_UTF8 + b"a: 1\n#\xe9\n", 2, "not UTF-8"),
        (b"a: 1\n\x1a", 2, r"U\+001A"),
        ("a: 1\nb: 2".encode("utf-16")[:-1], 2, "not UTF-8"),
        (b'a: 1\nb: "\\ud83d"\n', 2, "lacks its other half"),
        (b"a: 1\nb: \x00\n", 2, r"U\+0000"),
        (b"available_node_types: {head: }\n---\na: 1\n", 3, "second document"),
        (b"- a\n- b\n", 1, "the file must be a mapping"),
        (b"# nothing\n", None, "empty"),
        (b"apiVersion: ray.io/v1\nkind: RayCluster\n", 1, "spec is missing"),
        (b"tasks: []\n", 1, "this is a workload"),
        (b"headGroupSpec: {}\n", 1, "part of a manifest"),
    ],
)
def test_refuses_with_the_line_and_the_cause(content, line, cause):
    with pytest.raises(Unreadable, match=cause) as refusal:
        read_cluster(content, "c.yaml")
    assert str(refusal.value).startswith(f"c.yaml:{line}: " if line else "c.yaml: ")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(Unreadable, match=r"gone\.yaml: .*No such file"):
        read_clusters_file(tmp_path / "gone.yaml")
    with pytest.raises(Unreadable, match="is a folder"):
        read_clusters_file(tmp_path)


def aliases(levels, wrap):
    lines = [f"a{n}: &a{n} {wrap(f'*a{n - 1}')}" for n in range(1, levels)]
    return "\n".join(["a0: &a0 x", *lines]).encode()


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        pytest.param(b"#" * (MAX_BYTES + 1), "2 MiB", id="size"),
        pytest.param(b"[" * 100_000, "nested deeper", id="depth"),
        pytest.param(aliases(100, lambda a: f"[{a}]"), "nested deeper", id="depth by alias"),
        pytest.param(aliases(20, lambda a: f"[{', '.join([a] * 9)}]"), "200,000", id="expansion"),
        pytest.param(
            b"a: &a " + b"x" * 100_000 + b"\nb: [" + b"*a, " * 1000 + b"]", "200,000", id="text"
        ),
    ],
)
def test_limits(content, limit):
    with pytest.raises(Unreadable, match=limit):
        parse_documents(content, "c.yaml")


def test_nesting_up_to_the_limit_is_read():
    content = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert parse_documents(content.encode(), "c.yaml")[0].plain() == json.loads(content)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 8), st.text(" \n\t:-,[]{}&*!%#'\"\\<?|>019e.U"))
def test_any_edit_is_read_or_refused_by_name(at, length, insert):
    try:
        reading = read_cluster((CLEAN[:at] + insert + CLEAN[at + length :]).encode(), "c.yaml")
    except Unreadable as refusal:
        assert str(refusal).startswith("c.yaml:")
    else:
        assert reading.spec.from_proto(reading.spec.to_proto()) == reading.spec


@pytest.mark.parametrize("padding", ["", "#é" * 100_000], ids=["small", "large"])
def test_size_changes_neither_what_is_read_nor_the_line_of_a_refusal(padding):
    def parse(text):
        return parse_documents(f"{padding}\n{text}".encode(), "c.yaml")[0].plain()

    assert parse("{a:b: 1}") == {"a:b": 1}
    assert parse("{a: b?c}") == {"a": "b?c"}
    assert parse(json.dumps(["🐦"])) == ["🐦"]
    assert parse("a: &x.y 1\nb: *x.y") == {"a": 1, "b": 1}
    for broken in ("a: 1\n\tb: 2", "a: 1\nb: c: d", "a: 1\nb: \x00\nc: 3"):
        with pytest.raises(Unreadable, match=r"^c\.yaml:3: "):
            parse(broken)
