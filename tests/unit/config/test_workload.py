"""Tests the reading of workload files for `roost plan`."""

import pytest

from roost.config.errors import Unreadable
from roost.config.files.workload import read_workload
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.workload import WorkloadGroups, WorkloadTasks

CLEAN = """\
groups:
  - name: train
    strategy: STRICT_SPREAD
    count: 2
    bundles: [{CPU: 1}, {CPU: 4, memory: 1Gi}]
    bundle_label_selector: [{}, {zone: "!a"}]
tasks:
  - {name: infer, resources: {CPU: 1, GPU: 0.25}, count: 12, label_selector: {zone: a}}
  - {name: one, resources: {GPU: 1}}
"""
SAVED = {
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "quoted numbers": CLEAN.replace("12", '"12"').replace("0.25", "'0.25'").encode(),
    "empty values": CLEAN.replace("{name: one,", "{name: one, count: , label_selector: ,").encode(),
    "a merge key": CLEAN.replace("{name: one,", "{<<: {name: one},").encode(),
}


def read(content):
    return read_workload(content.encode(), "w.yaml")


def test_entries_come_in_the_files_order_with_just_what_they_ask_for():
    bundles = Shape.parse({"CPU": 1}), Shape.parse({"CPU": 4, "memory": 2**30}, {"zone": "!a"})
    entries = [
        WorkloadGroups("train", bundles, Strategy.STRICT_SPREAD, 2),
        WorkloadTasks("infer", Shape.parse({"CPU": 1, "GPU": 0.25}, {"zone": "a"}), 12),
        WorkloadTasks("one", Shape.parse({"GPU": 1}), 1),
    ]
    assert read(CLEAN) == (entries, [])


@pytest.mark.parametrize("form", SAVED)
def test_how_it_was_saved_makes_no_difference(form):
    assert read_workload(SAVED[form], "w.yaml") == read(CLEAN)


def test_a_count_of_zero_leaves_an_entry_out():
    assert read("tasks: [{name: a, resources: {CPU: 1}, count: 0}]\ngroups:") == ([], [])


@pytest.mark.parametrize(
    ("kind", "entry", "cause"),
    [
        ("tasks", "{resources: {CPU: 1}}", r"tasks\[1\] needs a name"),
        ("tasks", "{nmae: b}", "write name"),
        ("tasks", "{name: a}", "a is given twice: also on line 2"),
        ("tasks", "b", "must be a mapping"),
        ("tasks", "{name: b, count: 1.5}", "whole number"),
        ("tasks", "{name: b, count: -1}", "cannot be negative"),
        ("tasks", "{name: b, count: 1e13}", "at most 1,000,000,000,000"),
        ("tasks", "{name: b, count: 1,000}", "comma"),
        ("tasks", "{name: b, label_selector: {zone: in(a,b)}}", "put it in quotes"),
        ("groups", "{name: b, bundle: [{CPU: 1}]}", "write bundles"),
        ("tasks", "{name: b, count:12}", "space after the colon"),
        ("tasks", "{name: b, resources: {GPU: 1.5}}", "whole devices"),
        ("tasks", "{name: b, resources: {GPU: 0,5}}", "comma before 5"),
        ("tasks", "{name: b, resources: {memory: 8GB}}", "write 8Gi"),
        ("tasks", "{name: b, label_selector: {zone: in(a b)}}", r"write v, !v, in\(a,b\)"),
        ("groups", "{name: b, bundles: []}", "at least one bundle"),
        ("groups", "{name: b, bundles: {CPU: 1}}", "must be a list"),
        ("groups", "{name: b, bundles: [{CPU: 1}, {CPU: 0}]}", "bundle 1 is empty"),
        ("groups", "{name: b, bundles: [{CPU: 1}], strategy: pack}", "choose one of PACK"),
        ("groups", "{name: b, bundles: [{CPU: 1}], count: 100000}", "limit of 100,000 bundles"),
        (
            "groups",
            "{name: b, bundles: [{CPU: 1}, {CPU: 1}], bundle_label_selector: [{}]}",
            "each of the 2 bundles, but has 1",
        ),
    ],
)
def test_a_wrong_entry_is_refused_at_its_line(kind, entry, cause):
    first = "resources: {CPU: 1}" if kind == "tasks" else "bundles: [{CPU: 1}]"
    with pytest.raises(Unreadable, match=cause) as refusal:
        read(f"{kind}:\n  - {{name: a, {first}}}\n  - {entry}")
    assert refusal.value.line == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing", "it is empty"),
        ("- {name: a}", "a workload is a mapping"),
        ("available_node_types: {}", "neither tasks nor groups"),
        ("tasks: []\ngroup: [{name: a}]", ":2: group is not a known key: write groups"),
        ("tasks: []\n---\ntasks: []", ":3: a second document"),
        ("tasks: [{name: a}]\ngroups: [{name: a}]", ":2: the name a is given twice"),
    ],
)
def test_a_wrong_file_is_refused(content, cause):
    with pytest.raises(Unreadable, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ("resources: {CPU: 1}, cuont: 3", "Rename it to count"),
        ("resources: {CPU: 1}, num_gpus: 1", "under resources"),
        ("resources: {CPU: 1}, strategy: PACK", "under groups"),
        ("resources: {cpu: 1}", "Rename it to CPU"),
        ("resources: {memory: 512m}", "Write 512Mi"),
        ("count: 3", "Add resources"),
    ],
)
def test_a_likely_mistake_draws_one_warning(keys, fix):
    (finding,) = read(f"tasks:\n  - {{name: a, {keys}}}").findings
    assert (finding.severity, finding.line) == ("warning", 2)
    assert fix in finding.fix


def with_fallbacks(fallbacks):
    entry = "name: t, resources: {CPU: 1}, label_selector: {rack: 1}"
    return read_workload(f"tasks:\n- {{{entry},\n  fallback_strategy: {fallbacks}}}".encode(), "w")


def test_a_task_has_fallbacks():
    (entry,), findings = with_fallbacks("[{label_selector: {rack: 2}}, {label_selector: {}}]")
    assert (str(entry.shape), findings) == ("{CPU: 1} where preferably rack=1 or else rack=2", [])


@pytest.mark.parametrize(
    ("fallbacks", "words"),
    [
        ("{label_selector: {}}", "a list"),
        ("[{rack: 2}]", "label_selector is missing"),
        ("[{label_selectors: {}}]", "write label_selector"),
        ("[{label_selector: {}, resources: {}}]", "only a label_selector"),
        ("[{label_selector: {rack: a b}}]", "the selector for label rack"),
    ],
)
def test_a_bad_fallback_is_named_with_its_line(fallbacks, words):
    with pytest.raises(Unreadable, match=f"w:3.*{words}"):
        with_fallbacks(fallbacks)
