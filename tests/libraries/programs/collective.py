"""`util.collective` over gloo on two nodes, which meet through the key-value store.

When one node is lost, the other's call fails and does not hang, and a new group forms.
"""

import numpy
import ray
from cluster import kill_node
from ray.experimental import internal_kv
from ray.util import collective


@ray.remote(num_cpus=2)
class Member:
    def node_id(self):
        return ray.get_runtime_context().get_node_id()

    def join(self, rank, group):
        collective.init_collective_group(2, rank, "gloo", group)

    def sum(self, number, group):
        numbers = numpy.full(3, float(number))
        collective.allreduce(numbers, group)
        return numbers.tolist()


def sums(members, group):
    return ray.get([each.sum.remote(n + 1, group) for n, each in enumerate(members)])


members = [Member.remote() for _ in range(2)]
collective.create_collective_group(members, 2, [0, 1], "gloo", "declared")
assert sums(members, "declared") == [[3.0] * 3] * 2
assert internal_kv._internal_kv_list("") == []

lost = ray.get(members[1].node_id.remote())
unanswered = members[0].sum.remote(1, "declared")
kill_node(lost)
try:
    ray.get(unanswered)
except RuntimeError:
    ray.kill(members[0])
else:
    raise AssertionError("a sum was made without one of its members")

members = [Member.remote() for _ in range(2)]
ray.get([each.join.remote(rank, "joined") for rank, each in enumerate(members)])
assert sums(members, "joined") == [[3.0] * 3] * 2
