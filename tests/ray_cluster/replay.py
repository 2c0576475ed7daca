"""Recorded replies of Ray, served by a real gRPC server on loopback."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from roost.ray_cluster import connection as calls

HERE = Path(__file__).parent
METHODS = {each.path: each for each in vars(calls).values() if isinstance(each, calls.RayMethod)}


class Replay(grpc.GenericRpcHandler):
    """Serves one recording as Ray's GCS, and as each raylet on a port of its own.

    Tests edit its replies to make new situations.
    """

    def __init__(self, name, token=None, credentials=None):
        self.token, self.headers, self.servers = token, [], []
        # Called with the status before each is sent, and the number of those sent so far.
        self.before_status = lambda status, sent: None
        self.autoscaler_turns, self._sent = True, 0
        self.replies, self.raylet_replies, ports = {}, [], {}
        for call in json.loads((HERE / "recordings" / f"{name}.json").read_text()):
            reply = METHODS[call["method"]].reply.FromString(base64.b64decode(call["reply"]))
            if call["raylet"]:
                self.raylet_replies.append(reply)
                handler = _Raylet(self, reply)
                ports[int(call["raylet"].rpartition(":")[2])] = self._serve(handler, credentials)
            else:
                self.replies[call["method"], base64.b64decode(call["request"])] = reply
        port = self._serve(self, credentials)
        self.address = f"127.0.0.1:{port}"
        for raylet in self.reply(calls.RAYLETS).raylets:
            # One that was not asked is sent to the GCS's port, so that no call leaves this test.
            raylet.host, raylet.port = "127.0.0.1", ports.get(raylet.port, port)

    def _serve(self, handler, credentials):
        server = grpc.server(ThreadPoolExecutor(2), [handler])
        address = "127.0.0.1:0"
        if credentials:
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
        server.start()
        self.servers.append(server)
        return port

    def reply(self, method):
        return next(reply for (path, _), reply in self.replies.items() if path == method.path)

    @property
    def status(self):
        return self.reply(calls.STATUS)

    def drop(self, method):
        self.replies = {key: each for key, each in self.replies.items() if key[0] != method.path}

    def hide_raylets(self):
        """Point every raylet's address at the GCS's port, which answers no raylet's calls."""
        for raylet in self.reply(calls.RAYLETS).raylets:
            raylet.port = int(self.address.rpartition(":")[2])

    def check_token(self, context):
        given = dict(context.invocation_metadata()).get("authorization")
        self.headers.append(given)
        if self.token and given != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"no entry for {given}")

    def service(self, details):
        def answer(request, context):
            self.check_token(context)
            if (reply := self.replies.get((details.method, request))) is None:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such call was recorded")
            if details.method == calls.STATUS.path:
                self._advance(reply)
            return reply.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(answer)

    def _advance(self, status):
        if self.autoscaler_turns and status.HasField("scaling"):
            status.scaling.seen_serial = status.usage.serial
        status.usage.serial += 1
        self.before_status(status, self._sent)
        self._sent += 1

    def close(self):
        for server in self.servers:
            server.stop(None).wait()


class _Raylet(grpc.GenericRpcHandler):
    """Serves one raylet's recorded list of workers."""

    def __init__(self, replay, workers):
        self.replay, self.workers = replay, workers

    def service(self, details):
        def answer(request, context):
            self.replay.check_token(context)
            return self.workers.SerializeToString()

        is_known = details.method == calls.WORKERS.path
        return grpc.unary_unary_rpc_method_handler(answer) if is_known else None


def reasons(answer):
    return [(each["kind"], each["reason"], each["count"]) for each in answer["waiting"]]


def only(answer):
    (entry,) = answer["waiting"]
    return entry


def worker(ray):
    return next(
        node for node in ray.status.usage.nodes if "node:__internal_head__" not in node.total
    )


def add_request(ray, amounts, count=1):
    request = ray.status.usage.requests.add(count=count).request
    request.amounts.update(amounts)
    return request
