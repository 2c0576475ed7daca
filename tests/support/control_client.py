"""A client of the public gRPC API, as a user would write one."""

import grpc
from google.protobuf.message_factory import GetMessageClass

from roost.v1 import control_plane_pb2 as v1
from roost.v1.control_plane_pb2_grpc import ControlPlaneStub


class Control:
    """A client on which `control.GetStatus(**fields)` calls that method with those fields."""

    def __init__(self, address, token):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    def __getattr__(self, method):
        call = getattr(ControlPlaneStub(self.channel), method)
        methods = v1.DESCRIPTOR.services_by_name["ControlPlane"].methods_by_name
        request = GetMessageClass(methods[method].input_type)
        return lambda **fields: call(request(**fields), metadata=self.metadata, timeout=60)

    def status(self):
        """Return the cluster's status, or None while there is no leader."""
        try:
            return self.GetStatus()
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                raise

    def workers(self):
        return [node for node in self.GetStatus().nodes if node.state == "ALIVE" and not node.head]

    def group(self, id):
        return next(group for group in self.GetStatus().groups if group.id == id)

    def reasons(self):
        return [waiting.reason for waiting in self.Why().waiting]


def shape(**resources):
    return v1.Shape(resources=resources)


def cluster_file(worker, **top):
    """Return a cluster file with a zero-CPU head and one node type, "worker"."""
    types = {"head": {"resources": {"CPU": 0}}, "worker": worker}
    return {"max_workers": 4, "head_node_type": "head", "available_node_types": types} | top


def without_measurements(status):
    """Clear from a status what raylets only report, as the log does not keep it."""
    for work in (*status.jobs, *status.actors):
        work.ClearField("pid")
    for node in status.nodes:
        for field in ("used", "machine_memory_used", "machine_memory_limit"):
            node.ClearField(field)
        for holder in (each for top in node.holders for each in (top, *top.members)):
            holder.ClearField("used")
            holder.ClearField("pids")
    return status
