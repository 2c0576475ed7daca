"""A manifest, rehearsed as local processes."""

from tests.unit.config.kuberay.files import dump, group, ray_cluster, workers

SCRIPT = """
import roost

roost.init()

@roost.remote(resources={"disk": 1})
def work():
    return sorted(node["NodeType"] for node in roost.nodes())

print(roost.get(work.remote()))
"""


def test_a_manifest_runs_a_script_on_a_group_that_it_scales_up(sandbox):
    disks = workers("disks", maxReplicas=1, resources={"disk": "1"})
    file = sandbox.write("c.yaml", dump(ray_cluster(disks, head=group(params={"num-cpus": "0"}))))
    done = sandbox.roost("run", "--cluster", file, sandbox.write("script.py", SCRIPT))
    assert (done.returncode, done.stdout) == (0, "['disks', 'headgroup']\n")
