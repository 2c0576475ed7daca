"""Tests graphs of `.bind()` calls."""

import dataclasses
import gc
import os
import threading

import pytest

import roost
from roost.dag import InputNode, MultiOutputNode
from tests.support.driving import Caller, call, cluster_of, driving, is_gone
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def job(start_module_cluster):
    with driving(start_module_cluster(cluster_of({"CPU": 2}))):
        yield


@roost.remote
def add(a, b=1):
    return a + b


@roost.remote
class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount):
        self.count += amount
        return self.count

    @roost.method(num_returns=2)
    def split(self, by):
        return divmod(self.count, by)


@dataclasses.dataclass
class Box:
    content: object


def test_a_node_that_several_use_is_submitted_once_for_each_execution():
    counter = Counter.remote()
    shared = counter.add.bind(1)
    graph = add.bind(add.bind(shared, 10), b=shared)
    assert roost.get(counter.add.remote(0)) == 0
    assert [roost.get(graph.execute()) for _ in range(2)] == [12, 14]


def test_a_node_inside_an_argument_becomes_a_reference():
    def read(nested):
        return roost.get([nested["node"][0].content, nested["ref"]])

    graph = call.bind(read, {"node": [Box(add.bind(1))], "ref": roost.put(7)})
    assert roost.get(graph.execute()) == [2, 7]


def test_the_input_is_one_value_or_all_the_arguments():
    with InputNode() as given:
        whole, parts = add.bind(given), add.bind(given[0], given.content)
        attribute, item = add.bind(given.content), add.bind(given["key"])
    assert roost.get(whole.execute(roost.put(1))) == 2
    assert roost.get(parts.execute(1, content=5)) == 6
    assert roost.get([attribute.execute(Box(2)), item.execute({"key": 3})]) == [3, 4]
    with pytest.raises(ValueError, match="only one InputNode"):
        add.bind(given, InputNode()).execute(1)
    with pytest.raises(TypeError, match="cannot be iterated"):
        _, _ = given


def test_a_bound_class_is_a_new_actor_each_time_whose_calls_keep_the_order_of_binding():
    counter = Counter.options(num_cpus=0).bind(add.bind(4))
    counter.add.bind(100)
    with InputNode() as amount:
        graph = counter.add.options(name="last").bind(amount)
    assert [roost.get(graph.execute(n)) for n in (1, 2)] == [106, 107]
    assert roost.get(counter.execute().add.remote(0)) == 5
    with pytest.raises(AttributeError, match="Counter has no method 'subtract'"):
        counter.subtract.bind(1)


def test_several_outputs_and_several_results():
    quotient, remainder = (counter := Counter.remote(7)).split.bind(2)
    graph = MultiOutputNode([remainder, add.bind(quotient)])
    assert roost.get(graph.execute()) == [1, 4]
    with pytest.raises(TypeError, match=r"Counter\.split\(\): missing"):
        counter.split.bind()


def test_a_chain_may_be_longer_than_the_limit_on_recursion():
    graph = 0
    for _ in range(1200):
        graph = add.bind(graph)
    assert roost.get(graph.execute()) == 1200


def test_a_task_can_execute_a_graph_that_it_is_sent():
    with InputNode() as amount:
        graph = Counter.options(num_cpus=0).bind(1).add.bind(amount[0])
    assert roost.get(call.remote(lambda: roost.get(graph.execute([2])))) == 3


def test_a_bad_graph_submits_nothing():
    counter = Counter.remote()
    graph = add.bind(counter.add.bind(1), threading.Lock())
    with pytest.raises(TypeError, match="could not serialize a bound argument of type lock"):
        graph.execute()
    with pytest.raises(NotImplementedError, match=r"execute\(\)"):
        graph.experimental_compile()
    assert roost.get(counter.add.remote(0)) == 0


def test_an_actor_ends_with_its_graph_and_waits_for_no_garbage_collection():
    gc.disable()
    try:
        actor = Caller.remote()
        graph = call.bind(lambda box: roost.get(box[0]), [actor.call.bind(os.getpid), actor])
        pid = roost.get(graph.execute())
        del actor, graph
        wait_until(lambda: is_gone(pid))
    finally:
        gc.enable()


def test_a_slip_is_told_what_to_do():
    with InputNode() as given:
        graph = add.bind(given[0], given.b)
    with pytest.raises(KeyError, match="uses the input 'b', which execute"):
        graph.execute(1, 2)
    for node in (graph, Counter.bind().add):
        with pytest.raises(AttributeError, match=r"remote.*\.bind\(...\), and then call execute"):
            node.remote()
