"""Tests `roost up` and `roost apply` of a RayService, on local processes."""

import json
import os
import socket
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from roost import serve
from roost.config.files.cluster import read_clusters
from roost.core.model.quantities import to_numbers
from roost.serve._deploying.settings import DeploymentSettings
from tests.serve.web import Web, free_port, reply_of
from tests.support.driving import driving
from tests.support.files_server import FilesServer
from tests.support.manifests import group
from tests.support.packages import SlowPackage, tree, zip_of
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "deploy" / "examples"
OFFLINE = {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "no_proxy": "*"}
CODE = """
import os
import ray
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Model:
    def __init__(self, word="plain"):
        self.word = word

    def reconfigure(self, config):
        self.word = config

    def __call__(self, request):
        module = __import__(request.query_params.get("import", "os"))
        node = ray.get_runtime_context().get_node_id()
        found = {"word": self.word, "pid": os.getpid(), "node": node, "module": module.__name__}
        return found | {"secret": os.environ.get("SECRET")}

app = Model.bind()

def build(args):
    return Model.bind(args["word"])
"""


def ray_service(port, *applications, groups=None, **config):
    config |= {"http_options": {"port": port}, "applications": applications}
    file = YAML(typ="safe").load(EXAMPLES / "rayservice.yaml")
    file["spec"]["serveConfigV2"] = json.dumps(config)
    file["spec"]["rayClusterConfig"]["workerGroupSpecs"] = groups or [group("cpu", "4")]
    return file


def application(name, runtime_env=None, overrides=None, **keys):
    return {
        "name": name,
        "route_prefix": f"/{name}",
        "import_path": "model:app",
        "runtime_env": {"working_dir": "."} if runtime_env is None else runtime_env,
        "deployments": [{"name": "Model", **(overrides or {})}],
    } | keys


class Service:
    """A cluster whose manifest lies beside the code, away from the commands' folder."""

    def __init__(self, cluster, folder, port):
        self.cluster, self.web = cluster, Web(port)
        self.folder = tree(folder, {"model.py": CODE})

    def write(self, *applications, **keys):
        path = self.folder / "service.yaml"
        path.write_text(json.dumps(ray_service(self.web.port, *applications, **keys)))
        return path

    def apply(self, *applications, **keys):
        return self.cluster.json("apply", self.write(*applications, **keys))["serve"]

    def applications(self):
        done = self.cluster.roost("serve", "status", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["applications"]

    def settled(self):
        def statuses():
            found = self.applications()
            busy = any(each["status"] in ("DEPLOYING", "DELETING") for each in found.values())
            return not busy and [found]

        return wait_until(statuses, 90, 0.3)[0]

    def answer(self, path):
        return json.loads(wait_until(lambda: self.web.text(path), 90))


@pytest.fixture
def fresh(sandbox, tmp_path):
    sandbox.env |= OFFLINE
    return Service(sandbox, tmp_path / "code", free_port())


@pytest.fixture(scope="module")
def service(start_module_cluster, tmp_path_factory):
    """The example RayService, started while another server has its port."""
    with socket.create_server(("127.0.0.1", port := free_port())):
        text = (EXAMPLES / "rayservice.yaml").read_text().replace("8000", str(port))
        text = text.replace("working_dir: ", f"working_dir: {EXAMPLES}/")
        cluster = start_module_cluster(text, "--local", env=OFFLINE)
        assert "Address already in use" in cluster.roost("serve", "status", "--json").stdout
    return Service(cluster, tmp_path_factory.mktemp("code"), port)


def test_a_slow_install_is_named_buys_no_node_and_ends_in_an_answer(fresh, tmp_path):
    slow, cluster = SlowPackage(tmp_path / "slow"), fresh.cluster
    actor = {"num_cpus": 1, "runtime_env": slow.runtime_env}
    file = fresh.write(
        application("shop", overrides={"num_replicas": 2, "ray_actor_options": actor})
    )
    done = cluster.roost("up", "--local", "--no-dashboard", file)
    assert done.returncode == 0, done.stderr
    assert "roost serve status" in " ".join(done.stdout.split())
    wait_until(slow.builds, 90)

    def reasons():
        return [each["reason"] for each in cluster.json("why", "Model")["waiting"]]

    wait_until(lambda: reasons() == ["PREPARING_ENV"] * 2)
    wait_until(
        lambda: "PREPARING_ENV (coming): shop/Model" in cluster.roost("serve", "status").stdout
    )
    wait_until(lambda: "/shop" in fresh.answer("/-/routes"))
    early = fresh.web.send("/shop?import=slow")
    slow.finish()
    assert reply_of(early).json()["module"] == "slow"
    assert fresh.settled()["shop"]["deployments"]["Model"]["replica_states"] == {"RUNNING": 2}
    launched = [each["type"] for each in cluster.status()["instances"]]
    assert launched == ["cpu"]
    assert cluster.json("plan", file)["launch"] == {"cpu": 1}


def test_an_applications_own_slow_install_shows_under_its_deployment(fresh, tmp_path):
    slow, cluster = SlowPackage(tmp_path / "slow"), fresh.cluster
    overrides = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 1}}
    file = fresh.write(application("shop", {"working_dir": "."} | slow.runtime_env, overrides))
    done = cluster.roost("up", "--local", "--no-dashboard", file)
    assert done.returncode == 0, done.stderr
    starting = 503, "The application shop is starting: its import waits: PREPARING_ENV."
    wait_until(lambda: fresh.web.ask("/shop/a")[:2] == starting, 90)

    def waiting():
        return [(each["reason"], each["name"]) for each in cluster.json("why", "Model")["waiting"]]

    wait_until(lambda: waiting() == [("PREPARING_ENV", "shop/Model#import")])
    assert fresh.applications()["shop"]["route_prefix"] == "/shop"
    assert fresh.answer("/-/routes") == {}
    assert cluster.status()["instances"] == []
    slow.finish()
    assert fresh.answer("/shop?import=slow")["module"] == "slow"
    assert [each["type"] for each in cluster.status()["instances"]] == ["cpu"]


def test_the_example_answers_once_its_port_is_free(service):
    """This test must come before the tests that apply other files."""
    assert service.cluster.started["serve"]["url"] is None
    assert wait_until(lambda: service.web.text("/greet?name=Ada"), 90) == "Hello, Ada\n"


def test_a_rehearsal_of_a_script_deploys_nothing(fresh):
    script = fresh.cluster.write("s.py", "import roost\nprint(roost.util.list_named_actors(True))")
    done = fresh.cluster.roost("run", "--cluster", fresh.write(application("shop")), script)
    assert done.stdout == "[]\n", done.stderr


def test_apply_changes_only_what_the_file_changed(service):
    kept = application("kept", {"working_dir": ".", "env_vars": {"SECRET": "hush-hush"}})
    built = application("built", import_path="model.build", args={"word": "made"})
    service.apply(kept, built, application("tuned", {}, {"user_config": "one"}))
    before = {name: service.answer(f"/{name}") for name in ("kept", "built", "tuned")}
    assert [each["word"] for each in before.values()] == ["plain", "made", "one"]
    assert [each["secret"] for each in before.values()] == ["hush-hush", None, None]
    with driving(service.cluster):
        serve.run(serve.deployment(lambda: "mine", name="f").bind(), name="py", route_prefix="/py")

    tuned = application("tuned", {}, {"user_config": "two", "num_replicas": 4})
    assert service.apply(kept, tuned, target_capacity=50)["deleted"] == ["built"]
    found = service.settled()
    assert sorted(found) == ["kept", "py", "tuned"]
    assert found["tuned"]["deployments"]["Model"]["replica_states"] == {"RUNNING": 2}
    assert service.answer("/kept") == before["kept"]
    wait_until(lambda: service.answer("/tuned") == before["tuned"] | {"word": "two"})

    tree(service.folder, {"model.py": CODE.replace("plain", "edited")})
    service.apply(kept)
    wait_until(lambda: service.answer("/kept")["word"] == "edited", 90)
    assert service.web.text("/py") == "mine"
    with driving(service.cluster):
        serve.delete("py")
    assert "hush-hush" not in service.cluster.roost("history", "kept", "--json").stdout
    log = b"".join(
        p.read_bytes() for p in (service.cluster.state_dir / "logs").rglob("*") if p.is_file()
    )
    assert b"hush-hush" not in log


def test_a_bad_application_fails_alone(service):
    with FilesServer() as server:
        content = zip_of(service.cluster.folder / "a.zip", {"repo-1/far.py": CODE}).read_bytes()
        server.answers["/a.zip"] = 200, {}, content
        good = application("good", {"working_dir": f"{server.url}/a.zip"}, import_path="far:app")
        private = server.url.replace("//", "//ann:hush@")
        causes = {
            "No module named 'modle'": application("a", import_path="modle:app"),
            "apq": application("b", import_path="model:apq"),
            "Modle": application("c", overrides={"name": "Modle"}),
            "/good": application("d", route_prefix="/good"),
            "'nowhere', which does not exist": application("e", {"working_dir": "nowhere"}),
            "conda": application("f", {"conda": "base"}),
            "must start with '/'": application("g", route_prefix="g"),
            "needs an import_path": application("h", import_path=None),
            "HTTP 404": application("i", {"working_dir": f"{private}/b.zip"}),
            "'gone'": application("j", import_path="gone:app", route_prefix="/good/j"),
        }
        service.apply(good, *causes.values())
        found = service.settled()
    assert found["good"]["status"] == "RUNNING"
    assert "hush" not in json.dumps(found)
    assert service.web.ask("/good/j").status == 200
    for cause, each in causes.items():
        assert found[each["name"]]["status"] == "DEPLOY_FAILED"
        assert cause in found[each["name"]]["message"]
    assert "No module named 'modle'" in service.cluster.roost("serve", "status").stdout
    wait_until(lambda: "`roost serve status`" in service.cluster.roost("why").stdout)
    failed = "The application a has failed to deploy. `roost serve status` says why."
    assert service.web.ask("/a")[:2] == (503, failed)
    before = service.answer("/good")
    service.apply(good | {"import_path": "far:gone"})
    assert [each["status"] for each in service.settled().values()] == ["DEPLOY_FAILED"]
    assert service.answer("/good") == before


def test_suspending_a_group_moves_its_replicas(service):
    def move_to(name):
        groups = [group(each, "4", suspend=each != name) for each in ("cpu", "other")]
        service.apply(
            application("shop", overrides={"ray_actor_options": {"num_cpus": 4}}), groups=groups
        )

        def type_that_answers():
            node = service.answer("/shop")["node"]
            return next(
                each["type"] for each in service.cluster.status()["nodes"] if each["id"] == node
            )

        wait_until(lambda: type_that_answers() == name, 90)

    move_to("cpu")
    move_to("other")
    wait_until(
        lambda: all(
            n["type"] != "cpu" or n["state"] == "DEAD" for n in service.cluster.status()["nodes"]
        ),
        90,
    )


@pytest.mark.parametrize("capacity", [100, 50, 0])
@pytest.mark.parametrize(
    "overrides",
    [
        {"num_replicas": 0},
        {"num_replicas": "5", "ray_actor_options": {"num_gpus": 0.5, "memory": "1e9"}},
        {"num_replicas": "auto", "ray_actor_options": {"num_cpus": 2, "resources": {"a": 1}}},
        {"autoscaling_config": {"initial_replicas": 3, "max_replicas": 9}},
        {"num_replicas": 3, "placement_group_bundles": [{"CPU": 1}, {"CPU": 2, "GPU": 1}]},
    ],
)
def test_the_plan_has_what_serve_will_start(overrides, capacity):
    file = ray_service(0, application("a", overrides=overrides), target_capacity=capacity)
    (cluster,) = read_clusters(json.dumps(file).encode(), "a.yaml").clusters
    given = cluster.serve.applications[0].overrides["Model"]
    settings = DeploymentSettings(num_replicas=7).updated(given).scaled(capacity)
    count = settings.num_replicas
    if scaling := settings.autoscaling_config:
        count = scaling.initial_replicas or scaling.min_replicas
    planned = Counter()
    for entry in cluster.workload:
        for shape in getattr(entry, "bundles", None) or [entry.shape]:
            planned.update({name: n * entry.times for name, n in to_numbers(shape.amounts).items()})
    assert planned == Counter({name: n * count for name, n in settings.resources().items()})


def test_max_replicas_per_node_starts_the_nodes_that_the_plan_shows(service):
    overrides = {
        "num_replicas": 2,
        "max_replicas_per_node": 1,
        "ray_actor_options": {"num_cpus": 1},
    }
    groups = [group("spread", "4", maxReplicas=2)]
    service.apply(application("apart", overrides=overrides), groups=groups)
    assert service.cluster.json("plan", service.folder / "service.yaml")["launch"] == {"spread": 2}

    nodes = {}

    def both_have_answered():
        found = service.answer("/apart")
        nodes[found["pid"]] = found["node"]
        return len(nodes) == 2

    wait_until(both_have_answered, 90)
    assert len(set(nodes.values())) == 2
