"""Tests `roost check` and `roost plan`, and runs the files that they read on real clusters."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[3] / "deploy/examples"
GIB = 2**30


def launcher(max_workers=100, **types):
    head = {"resources": {"CPU": 0}}
    return {"max_workers": max_workers, "available_node_types": {"head": head, **types}}


def tasks(**entries):
    return {
        "tasks": [
            {"name": name, "resources": resources, "count": count}
            for name, (resources, count) in entries.items()
        ]
    }


def manifest(name, cpus=2, **group):
    def template(cpu):
        limits = {"cpu": cpu, "memory": "1Gi"}
        return {"spec": {"containers": [{"name": "ray", "resources": {"limits": limits}}]}}

    spec = {
        "enableInTreeAutoscaling": True,
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": template(1)},
        "workerGroupSpecs": [
            {"groupName": "small", "maxReplicas": 3, "template": template(cpus), **group}
        ],
    }
    kind = {"apiVersion": "ray.io/v1", "kind": "RayCluster"}
    return json.dumps({**kind, "metadata": {"name": name}, "spec": spec})


@pytest.fixture
def plan(sandbox):
    def run(cluster, workload, *options):
        files = sandbox.write("c.yaml", cluster), sandbox.write("w.yaml", workload)
        done = sandbox.roost("plan", *files, *options)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode, json.loads(done.stdout) if "--json" in options else done.stdout

    return run


def test_check_gives_each_type_and_the_gang(sandbox):
    answer = sandbox.json("check", "-", input=manifest("a", minReplicas=1, replicas=2))
    (cluster,) = answer["clusters"]
    assert (cluster["name"], cluster["head"], cluster["max_workers"]) == ("a", "headgroup", 3)
    small = cluster["node_types"]["small"]
    assert small["resources"] == {"CPU": 2, "memory": GIB}
    assert [small[f"{key}_workers"] for key in ("min", "max", "initial")] == [1, 3, 2]
    gang = cluster["gang"]
    assert (gang["min_member"], gang["min_resources"]) == (2, {"cpu": 3, "memory": 2 * GIB})
    assert (gang["maximum"]["members"], answer["findings"]) == (4, [])


MISTAKEN = """\
max_workers: 9
available_node_types:
  head: {resources: {CPU: 0}}
  worker: {resources: {CPU: 1}, min_workers: 3, max_workers: 2}
"""


def test_an_error_is_shown_by_check_and_plan_and_refused_by_the_rest(sandbox):
    sandbox.write("c.yaml", MISTAKEN)
    shown = sandbox.roost("check", "c.yaml")
    assert (shown.returncode, shown.stderr) == (1, "")
    assert "c.yaml:4: error" in shown.stdout
    assert "Set its max_workers to at least 3" in shown.stdout
    planned = sandbox.roost("plan", "c.yaml", "--json")
    assert (planned.returncode, json.loads(planned.stdout)["findings"][0]["line"]) == (1, 4)
    refused = sandbox.roost("up", "c.yaml")
    assert refused.returncode == 2
    assert "error: c.yaml:4: node type worker: min_workers (3)" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["check", "-"], "stdin:2: the key a is given twice"),
        (["plan", "-", "-"], "only one file can be -"),
        (["plan", "c.yaml", "gone.yaml"], "gone.yaml: cannot read it"),
        (["plan", "c.yaml", "c.yaml"], "neither tasks nor groups"),
        (["check", "c.yaml", "--prices", "-"], "stdin:2: the key a is given twice"),
    ],
)
def test_unreadable_input_exits_2_with_nothing_on_stdout(sandbox, arguments, error):
    sandbox.write("c.yaml", launcher())
    done = sandbox.roost(*arguments, "--json", input="a: 1\na: 2")
    assert (done.returncode, done.stdout) == (2, "")
    assert error in done.stderr


def test_one_of_several_clusters_is_picked_with_only_its_own_findings(sandbox):
    documents = manifest("a", minReplicas=9), manifest("b", minReplicas=2)
    sandbox.write("c.yaml", "\n---\n".join(documents))
    unpicked = sandbox.roost("plan", "c.yaml")
    assert unpicked.returncode == 2
    assert "--pick and a name or number from 1 (a), 2 (b)" in unpicked.stderr
    for pick in ("b", "2"):
        assert sandbox.json("plan", "c.yaml", "--pick", pick)["launch"] == {"small": 2}


def test_a_prices_file_decides_which_type_launches(sandbox, plan):
    cluster = launcher(
        snug={"node_config": {"InstanceType": "m5.large"}}, roomy={"resources": {"CPU": 16}}
    )
    workload = tasks(a=({"CPU": 2}, 1))
    _, answer = plan(cluster, workload, "--json")
    assert (answer["launch"], answer["price_per_hour"]) == ({"snug": 1}, None)
    prices = sandbox.write("p.yaml", "m5.large: 3\nroomy: 0.526")
    _, answer = plan(cluster, workload, "--json", "--prices", prices)
    assert (answer["launch"], answer["price_per_hour"]) == ({"roomy": 1}, 0.526)


def test_json_lists_every_node_with_its_bundles(plan):
    group = {"name": "g", "count": 2, "bundles": [{"CPU": 4}]}
    workload = {"groups": [group], **tasks(a=({"CPU": 2}, 4))}
    status, answer = plan(launcher(n={"resources": {"CPU": 4}}), workload, "--json")
    head, *workers = answer["nodes"]
    assert (status, head, answer["waiting"]) == (0, {"type": "head", "holds": []}, [])
    expected = [[{"demand": "g", "copy": copy, "bundle": 0, "count": 1}] for copy in (0, 1)]
    expected += [[{"demand": "a", "count": 2}]] * 2
    assert sorted((node["holds"] for node in workers), key=str) == sorted(expected, key=str)


def test_a_near_miss_in_memory_reports_the_exact_shortfall(plan):
    offer = {"resources": {"CPU": 8, "memory": 32_169_305_047}, "min_workers": 1, "max_workers": 5}
    status, answer = plan(launcher(n=offer), tasks(a=({"CPU": 8, "memory": "30Gi"}, 1)), "--json")
    (waiting,) = answer["waiting"]
    assert (status, answer["launch"], waiting["reason"]) == (1, {"n": 1}, "NO_NODE_TYPE")
    assert f"memory 32169305047 ({30 * GIB - 32_169_305_047} short)" in waiting["detail"]


def test_a_suspended_type_has_no_minimum_and_is_named_by_work_that_needs_it(plan):
    def cluster(suspend):
        a = {"resources": {"CPU": 4, "only": 1}, "min_workers": 2, "suspend": suspend}
        return launcher(a=a | {"max_workers": 5}, b={"resources": {"CPU": 4}, "max_workers": 5})

    workload = tasks(plain=({"CPU": 1}, 4), picky=({"only": 1}, 1))
    status, answer = plan(cluster(suspend=True), workload, "--json")
    assert (status, answer["launch"]) == (1, {"b": 1})
    assert [(w["demand"], w["reason"]) for w in answer["waiting"]] == [("picky", "SUSPENDED")]
    status, answer = plan(cluster(suspend=False), workload, "--json")
    assert (status, answer["launch"]) == (0, {"a": 2})


def test_the_whole_backlog_is_planned_at_once_however_long(plan):
    cluster = launcher(max_workers=10**7, n={"resources": {"CPU": 15}})
    _, answer = plan(cluster, tasks(a=({"CPU": 15}, 1000)), "--json")
    assert (answer["launch"], len(answer["nodes"])) == ({"n": 1000}, 1001)
    _, page = plan(cluster, tasks(a=({"CPU": 15}, 10**6)))
    assert "1,000,000 x n each hold 1 a" in page
    assert len(page.splitlines()) < 20


def test_json_refuses_more_nodes_than_its_limit(sandbox):
    cluster = launcher(max_workers=10**7, n={"resources": {"CPU": 1}, "min_workers": 10**6 + 1})
    done = sandbox.roost("plan", "-", "--json", input=json.dumps(cluster))
    assert (done.returncode, done.stdout) == (2, "")
    assert "lists at most 1,000,000" in done.stderr


def test_the_picture_shows_each_device_and_folds_copies_of_a_group(plan):
    cluster = launcher(g={"resources": {"GPU": 4}, "max_workers": 1}, c={"resources": {"CPU": 2}})
    workload = tasks(a=({"GPU": 0.25}, 5), b=({"GPU": 0.25}, 1))
    workload["groups"] = [{"name": "team", "count": 30, "bundles": [{"CPU": 2}]}]
    lines = [" ".join(line.split()) for line in plan(cluster, workload)[1].splitlines()]
    at = lines.index("1 x g holds 5 a, 1 b")
    assert lines[at + 1 : at + 7] == [
        "GPU 0 [aaaaaaaaaaaaaaaaaaaaaaaa] 1/1: a",
        "GPU 1 [aaaaaabbbbbb............] 0.5/1: a 0.25, b 0.25",
        "GPU 2-3 [........................] 0/1 each",
        "",
        "30 x c each hold 1 bundle of team",
        "CPU [tttttttttttttttttttttttt] 2/2",
    ]


def test_a_cap_of_a_kuberay_file_is_explained_in_its_own_keys(plan):
    status, page = plan(manifest("a"), tasks(a=({"CPU": 2}, 4)))
    assert status == 1
    assert "raise maxReplicas of small to 4." in " ".join(page.split())
    assert "max_workers" not in page


def test_names_cannot_act_on_the_terminal(plan):
    name = "[bold]\x1b[2J"
    _, page = plan(
        launcher(**{name: {"resources": {"GPU": 1}}}), tasks(**{name: ({"GPU": 1}, 101)})
    )
    assert "\x1b" not in page
    assert "[bold]\\x1b[2J" in page


def test_the_examples_show_a_finding_a_price_and_a_wait_within_80_columns(sandbox):
    checked = sandbox.roost("check", "raycluster.yaml", cwd=EXAMPLES)
    assert (checked.returncode, checked.stdout.splitlines()[-1]) == (0, "1 warning.")
    files = "raycluster.yaml", "workload.yaml", "--prices", "prices.yaml"
    planned = sandbox.roost("plan", *files, cwd=EXAMPLES)
    assert planned.returncode == 1
    assert "an hour" in planned.stdout
    assert "NO_NODE_TYPE (never): 1 of 1 finetune would wait" in planned.stdout
    assert max(map(len, (checked.stdout + planned.stdout).splitlines())) <= 80


def test_a_kuberay_file_on_stdin_runs_a_script(sandbox):
    script = sandbox.write(
        "script.py",
        """\
import roost
roost.init()
roost.get(roost.remote(num_cpus=2)(lambda: None).remote())
print(sorted((node["NodeType"], node["Resources"].get("CPU", 0)) for node in roost.nodes()))
""",
    )
    done = sandbox.roost("run", "--cluster", "-", script, input=manifest("a"))
    assert done.stdout == "[('headgroup', 0), ('small', 2.0)]\n", done.stderr


DETECTING = """\
import time, roost
roost.init()
roost.get(roost.remote(memory=2**20)(lambda: None).remote())
head, worker = (node["Resources"] for node in roost.nodes())
print(head, worker["object_store_memory"], worker["memory"] > 0)
print(*(f()["object_store_memory"] for f in (roost.cluster_resources, roost.available_resources)))
huge = roost.remote(memory=worker["memory"] + 1)(lambda: None).remote()
while not (why := roost.why(huge)) or why.outlook != "never":
    time.sleep(0.02)
print(why.reason, len(roost.nodes()))
"""


def test_a_type_that_states_no_memory_offers_what_it_detects(sandbox, plan):
    cluster = launcher(cpu={"resources": {"CPU": 1}}, none={"resources": {"CPU": 1, "memory": 0}})
    status, planned = plan(cluster, tasks(a=({"CPU": 1, "memory": GIB}, 2)), "--json")
    assert (status, planned["launch"], planned["assumed_memory"]) == (0, {"cpu": 2}, ["cpu"])
    _, page = plan(cluster, tasks(a=({"CPU": 1, "memory": GIB}, 2)))
    assert "states no memory for cpu" in page and "memory  [" not in page
    files = sandbox.write("c.yaml", cluster), sandbox.write("script.py", DETECTING)
    done = sandbox.roost("run", "--cluster", *files, env={"ROOST_OBJECT_STORE_MEMORY": "5M"})
    assert done.stdout.splitlines() == [
        "{'object_store_memory': 5000000.0} 5000000.0 True",
        "10000000.0 10000000.0",
        "NO_NODE_TYPE 2",
    ], done.stderr


def test_up_and_apply_take_a_kuberay_file_and_its_prices(sandbox):
    prices = sandbox.write("p.yaml", "small: 0.25")
    sandbox.json("up", "-", "--local", input=manifest("a"))
    sandbox.json("apply", "-", "--prices", prices, input=manifest("a", minReplicas=1))
    wait_until(lambda: sandbox.status()["price_per_hour"] == 0.25)


BURST = """\
import json, sys, roost
roost.init()

@roost.remote
class Holder:
    def ready(self): ...

holders = [
    Holder.options(num_cpus=task["resources"]["CPU"], num_gpus=task["resources"].get("GPU"))
    .remote()
    for task in json.load(open(sys.argv[1]))["tasks"]
    for _ in range(task["count"])
]
roost.get([holder.ready.remote() for holder in holders])
"""


def test_a_real_cluster_launches_just_what_plan_printed(start_cluster):
    # Taken one by one, in order, these would need a third node of the cheapest type.
    workload = tasks(small=({"CPU": 4}, 2), big=({"CPU": 6}, 2), g=({"CPU": 1, "GPU": 0.5}, 2))
    cluster = start_cluster(
        launcher(
            ten={"resources": {"CPU": 10}, "price": 1},
            wide={"resources": {"CPU": 32}, "price": 5},
            gpu={"resources": {"CPU": 2, "GPU": 1}, "price": 2},
        )
    )
    file = cluster.write("w.json", workload)
    planned = cluster.json("plan", cluster.file, file)
    assert planned["launch"] == {"ten": 2, "gpu": 1}
    done = cluster.roost("run", cluster.write("burst.py", BURST), file)
    assert done.returncode == 0, done.stderr
    status = cluster.json("status", "--all")
    assert Counter(instance["type"] for instance in status["instances"]) == planned["launch"]
    assert status["price_per_hour"] == planned["price_per_hour"]
