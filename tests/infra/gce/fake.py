"""A fake Compute Engine on loopback, for Google's own client library to call.

Google has no emulator. This one parses every request into the library's type for it, refusing
unknown fields and enum values, applies the API's documented rules, and answers with the library's
types. An operation takes one step each time that the machines are listed.
"""

import itertools
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from google.cloud import compute_v1 as api
from google.protobuf import json_format

from tests.infra.gce.constants import GPU, IMAGE, PROJECT, REGION, SUBNETWORK, ZONES

_ZONE = "zones/(?P<zone>[^/]+)"
_INSTANCE = f"{_ZONE}/instances/(?P<instance>[^/]+)"
# The library's name for each request, without "Request", by its method and its path in a project.
_ROUTES = {
    "GET aggregated/instances": "AggregatedListInstances",
    f"POST {_ZONE}/instances": "InsertInstance",
    f"GET {_INSTANCE}": "GetInstance",
    f"DELETE {_INSTANCE}": "DeleteInstance",
    f"GET {_INSTANCE}/getGuestAttributes": "GetGuestAttributesInstance",
    f"GET {_ZONE}/operations": "ListZoneOperations",
    f"GET {_ZONE}/operations/(?P<operation>[^/]+)": "GetZoneOperation",
    f"GET {_ZONE}/machineTypes/(?P<machine_type>[^/]+)": "GetMachineType",
    f"GET {_ZONE}/acceleratorTypes/(?P<accelerator_type>[^/]+)": "GetAcceleratorType",
    "GET regions/(?P<region>[^/]+)": "GetRegion",
    "GET regions/(?P<region>[^/]+)/subnetworks": "ListSubnetworks",
    "GET global/instanceTemplates/(?P<instance_template>[^/]+)": "GetInstanceTemplate",
    "GET global/images/family/(?P<family>[^/]+)": "GetFromFamilyImage",
}
_MACHINE_TYPES = ("n1-standard-2", "n1-standard-4", "g2-standard-4")


class Refusal(Exception):
    """An error as the API gives it: an HTTP status, a reason and a message."""


@dataclass
class Fault:
    """An error for the next `times` requests of a kind, in the call or else in its operation."""

    kind: str
    refusal: Refusal
    zone: str | None
    times: int
    in_operation: bool


def require(condition, what):
    if not condition:
        raise Refusal(400, "invalid", f"Invalid value for {what}")


def found(resource, name):
    if resource is None or resource is False:
        raise Refusal(404, "notFound", f"The resource '{name}' was not found")
    return resource


def check_enums(message):
    """Refuse unknown enum values. The library has them as text, and lists them in a class."""
    for field, value in message.ListFields():
        listed = field.name.title().replace("_", "")
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for each in [value] if hasattr(value, "ListFields") else value:
                check_enums(each)
        elif values := getattr(getattr(api, message.DESCRIPTOR.name), listed, None):
            require(value in values.__members__, field.name)


def check_instance(body, zone):
    """Apply the rules in the API's reference that the library's types do not hold."""
    require(re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", body.name), "name")
    require(all(re.fullmatch("[-_a-z0-9]{0,63}", each) for each in body.labels.values()), "labels")
    keys = [item.key for item in body.metadata.items]
    require(len(keys) == len(set(keys)), "metadata")
    require(body.disks and body.disks[0].boot, "disks")
    local = [disk for disk in body.disks if disk.type_ == "SCRATCH"]
    require(not any(disk.initialize_params.labels for disk in local), "a local SSD's labels")
    require(body.network_interfaces, "networkInterfaces")
    urls = [body.machine_type, *(each.accelerator_type for each in body.guest_accelerators)]
    urls += filter(None, (disk.initialize_params.disk_type for disk in body.disks))
    require(all(re.fullmatch(f"zones/{zone}/[a-z]+Types/[^/]+", url) for url in urls), "a type")
    scheduling = body.scheduling
    is_spot = scheduling.provisioning_model == "SPOT"
    if body.guest_accelerators or "/g2-" in body.machine_type or is_spot or scheduling.preemptible:
        require(scheduling.on_host_maintenance == "TERMINATE", "onHostMaintenance")
    require(not (is_spot or scheduling.preemptible) or not scheduling.automatic_restart, "restart")
    require(is_spot or not scheduling.instance_termination_action, "instanceTerminationAction")


class FakeGce:
    """The fake. If `boot` is set, each machine that starts is handed to it with its script."""

    def __init__(self):
        self._lock = threading.RLock()
        self._numbers = itertools.count(2**63)
        self.machines, self.templates, self.attributes = {}, {}, {}
        self.requests, self.faults, self.boot = [], [], None
        # While `late`, no machine is listed and no operation moves on.
        self.late, self.zone_down, self.page_size = False, None, None
        # How many of the next launches succeed but lose their answer.
        self.answers_to_lose = 0
        self._operations, self._steps, self._by_request_id = {}, [], {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, kind, status, code, message="Injected.", zone=None, times=10**9):
        """Refuse requests. A code in capitals fails the operation, and not the call."""
        with self._lock:
            refusal = Refusal(status, code, message)
            self.faults.append(Fault(kind, refusal, zone, times, code.isupper()))

    def heal(self):
        with self._lock:
            self.faults.clear()

    def sent(self, kind):
        return [each for each in list(self.requests) if type(each).__name__ == f"{kind}Request"]

    def alive(self):
        """Return the machines that exist and are not on their way out. Stopped ones count."""
        with self._lock:
            return [each for each in self.machines.values() if each.status != "STOPPING"]

    def end(self, machine, operation_type):
        """Stop a machine as Google or its system would, or delete it if it asked for that."""
        with self._lock:
            self._operation(machine, operation_type).status = "DONE"
            if machine.status != "STOPPING":
                machine.status = "TERMINATED"
            if (
                machine.scheduling.instance_termination_action == "DELETE"
                and "preempted" in operation_type
            ):
                self.machines.pop((machine.zone, machine.name), None)

    def power_off(self, number, booted):
        """Take in what a booted machine told its metadata service and the API as it ended."""
        with self._lock:
            for machine in [each for each in self.alive() if each.id == number]:
                self.attributes[number] = booted.gce_metadata.get("guest-attributes/roost/stopped")
                self.end(machine, "compute.instances.guestTerminate")
                if booted.deletions:
                    self._DeleteInstance(
                        api.DeleteInstanceRequest(zone=machine.zone, instance=machine.name)
                    )

    def _answer(self, method, target, body):
        url = urlsplit(target)
        project, path = re.fullmatch("/compute/v1/projects/([^/]+)/(.+)", url.path).groups()
        routes = (
            (re.fullmatch(route, f"{method} {path}"), kind) for route, kind in _ROUTES.items()
        )
        match, kind = next(each for each in routes if each[0])
        fields = {key: value == "true" or value for key, value in parse_qsl(url.query)}
        fields |= match.groupdict() | {"project": project}
        fields |= {"instanceResource": json.loads(body)} if body else {}
        request = getattr(api, f"{kind}Request")()
        check_enums(json_format.ParseDict(fields, type(request).pb(request)))
        with self._lock:
            self.requests.append(request)
            if refusal := self._fault(kind, fields.get("zone"), in_operation=False):
                raise refusal
            if fields.get("zone", "") == self.zone_down:
                raise Refusal(503, "backendError", "The zone is unavailable")
            answer = getattr(self, f"_{kind}")(request)
            return type(answer).to_json(answer, use_integers_for_enums=False)

    def _fault(self, kind, zone, in_operation):
        for fault in self.faults:
            is_for_it = (fault.kind, fault.in_operation) == (kind, in_operation)
            if fault.times and is_for_it and fault.zone in (None, zone):
                fault.times -= 1
                return fault.refusal
        return None

    def _operation(self, machine, kind):
        name = f"operation-{len(self._operations)}"
        fields = {"operation_type": kind, "target_id": machine.id, "status": "RUNNING"}
        return self._operations.setdefault(name, api.Operation(name=name, **fields))

    def _finish(self, operation, refusal):
        operation.status = "DONE"
        if refusal:
            operation.http_error_status_code, code, message = refusal.args
            operation.error = {"errors": [{"code": code, "message": message}]}

    def _machine(self, request):
        return found(self.machines.get((request.zone, request.instance)), request.instance)

    def _AggregatedListInstances(self, request):
        if not self.late:
            self._steps = [steps for steps in self._steps if next(steps, False)]
        key, value = re.fullmatch(r'labels\.(\S+) = "(\S+)"', request.filter).groups()
        shown = [
            each
            for each in self.machines.values()
            if each.labels.get(key) == value and each.zone != self.zone_down
            if not self.late and request.project == PROJECT
        ]
        start = int(request.page_token or 0)
        end = start + (self.page_size or request.max_results)
        page = {zone: [m for m in shown[start:end] if m.zone == zone] for zone in ZONES}
        return api.InstanceAggregatedList(
            items={f"zones/{zone}": {"instances": each} for zone, each in page.items()},
            next_page_token=str(end) if end < len(shown) else "",
            unreachables=[f"zones/{self.zone_down}"] if self.zone_down else [],
        )

    def _InsertInstance(self, request):
        if request.request_id in self._by_request_id:
            return self._by_request_id[request.request_id]
        machine = self._with_template(request)
        check_instance(machine, request.zone)
        if (request.zone, machine.name) in self.machines:
            raise Refusal(409, "alreadyExists", f"The resource '{machine.name}' already exists")
        machine.id, machine.zone, machine.status = next(self._numbers), request.zone, "PROVISIONING"
        machine.creation_timestamp = f"2027-01-01T00:00:00.{len(self._operations):03}-08:00"
        self.machines[machine.zone, machine.name] = machine
        operation = self._by_request_id[request.request_id] = self._operation(machine, "insert")
        refusal = self._fault("InsertInstance", request.zone, in_operation=True)
        self._steps.append(self._creating(machine, operation, refusal))
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            raise Refusal(503, "backendError", "The gateway gave up")
        return operation

    def _with_template(self, request):
        """Return the request's machine. Each of its fields replaces that of its template."""
        fields = {}
        if name := request.source_instance_template.rpartition("/")[2]:
            fields = json_format.MessageToDict(api.InstanceProperties.pb(self.templates[name]))
            fields["machineType"] = f"zones/{request.zone}/machineTypes/{fields['machineType']}"
        fields |= json_format.MessageToDict(api.Instance.pb(request.instance_resource))
        return api.Instance.from_json(json.dumps(fields))

    def _creating(self, machine, operation, refusal):
        if refusal:
            machine.status = "STOPPING"
            yield True
            self.machines.pop((machine.zone, machine.name), None)
        elif machine.status == "PROVISIONING":
            machine.status = "RUNNING"
            if self.boot:
                script = next(m.value for m in machine.metadata.items if m.key == "startup-script")
                known = {"name": machine.name, "zone": f"projects/1/zones/{machine.zone}"}
                if machine.service_accounts:
                    known["service-accounts/default/token"] = '{"access_token":"made-up"}'
                self.boot.start(machine.id, script.encode(), gce_metadata=known)
        self._finish(operation, refusal)

    def _DeleteInstance(self, request):
        machine = self._machine(request)
        require(not machine.deletion_protection, "deletionProtection")
        operation = self._operation(machine, "delete")
        if refusal := self._fault("DeleteInstance", request.zone, in_operation=True):
            self._finish(operation, refusal)
            return operation
        machine.status = "STOPPING"
        if self.boot:
            self.boot.pull_the_plug(machine.id)
        self._steps.append(self._deleting(machine, operation))
        return operation

    def _deleting(self, machine, operation):
        yield True
        self.machines.pop((machine.zone, machine.name), None)
        self._finish(operation, None)

    def _GetInstance(self, request):
        return self._machine(request)

    def _GetGuestAttributesInstance(self, request):
        machine = self._machine(request)
        require("enable-guest-attributes" in [each.key for each in machine.metadata.items], "it")
        value = found(self.attributes.get(machine.id), request.variable_key)
        return api.GuestAttributes(variable_key=request.variable_key, variable_value=value)

    def _GetZoneOperation(self, request):
        return found(self._operations.get(request.operation), request.operation)

    def _ListZoneOperations(self, request):
        number = int(request.filter.removeprefix("targetId = "))
        return api.OperationList(
            items=[o for o in self._operations.values() if o.target_id == number]
        )

    def _GetMachineType(self, request):
        found(request.machine_type in _MACHINE_TYPES, request.machine_type)
        return api.MachineType(name=request.machine_type)

    def _GetAcceleratorType(self, request):
        """Only the second zone has a GPU to attach."""
        found((request.zone, request.accelerator_type) == (ZONES[1], GPU), request.accelerator_type)
        return api.AcceleratorType(name=GPU)

    def _GetRegion(self, request):
        found(request.region == REGION, request.region)
        return api.Region(zones=[f"projects/{PROJECT}/zones/{zone}" for zone in ZONES])

    def _ListSubnetworks(self, request):
        subnetworks = [
            {
                "self_link": "proxies",
                "network": "global/networks/default",
                "purpose": "REGIONAL_MANAGED_PROXY",
            },
            {"self_link": "other", "network": "global/networks/other", "purpose": "PRIVATE"},
            {"self_link": SUBNETWORK, "network": "global/networks/default", "purpose": "PRIVATE"},
        ]
        return api.SubnetworkList(items=subnetworks if request.region == REGION else [])

    def _GetInstanceTemplate(self, request):
        name = request.instance_template
        return api.InstanceTemplate(properties=found(self.templates.get(name), name))

    def _GetFromFamilyImage(self, request):
        url = f"projects/{request.project}/global/images/family/{request.family}"
        found(url == IMAGE, url)
        return api.Image(name=request.family)

    def _handler(fake):
        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                try:
                    if self.path == "/token":
                        status, text = 200, '{"access_token": "made-up", "expires_in": 3600}'
                    else:
                        require(self.headers["Authorization"].startswith("Bearer "), "credentials")
                        status, text = 200, fake._answer(self.command, self.path, body)
                except Refusal as refusal:
                    status, reason, message = refusal.args
                    errors = [{"reason": reason, "message": message, "domain": "global"}]
                    text = json.dumps(
                        {"error": {"code": status, "message": message, "errors": errors}}
                    )
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            do_GET = do_POST = do_DELETE = serve

            def log_message(self, *_):
                pass

        return Handler
