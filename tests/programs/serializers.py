"""A value that does not pickle is found out, and given a serializer."""

import io
import threading

import ray
from ray import cloudpickle


class Connection:
    def __init__(self, url):
        self.url, self.lock = url, threading.Lock()


@ray.remote
def url_of(connection):
    return connection.url


ray.init()
connection = Connection("db://local")
try:
    url_of.remote(connection)
except TypeError:
    print("it does not pickle")
works, failures = ray.util.inspect_serializability(connection, print_file=io.StringIO())
print(works, [failure.obj is connection.lock for failure in failures])

ray.util.register_serializer(Connection, serializer=lambda it: it.url, deserializer=Connection)
print(ray.get(url_of.remote(connection)), cloudpickle.loads(cloudpickle.dumps(connection)).url)
ray.util.deregister_serializer(Connection)
try:
    ray.put(connection)
except TypeError:
    print("again it does not")
