"""moto's EC2 on loopback, behind a proxy that injects errors and adds what moto lacks."""

import base64
import contextlib
import logging
import threading
from collections import defaultdict
from dataclasses import dataclass
from xml.sax.saxutils import escape

import boto3
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.ec2.models.instances import StateReason
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.infra.ec2.constants import (
    IMAGE,
    NOT_SHARED,
    OTHER_ACCOUNT,
    OTHER_KEY,
    REGION,
    SOLD_OUT,
    ZONES,
)

KEYS = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up-secret"}
_STATUSES = {SOLD_OUT: 500, "InternalError": 500, "RequestLimitExceeded": 503, "AuthFailure": 401}


@dataclass
class Fault:
    """An error that the cloud gives for the next `times` requests that match."""

    action: str
    code: str
    message: str
    # Parameters that a request must have.
    where: dict[str, str]
    times: int


def refusal(code, message):
    error = f"<Code>{code}</Code><Message>{escape(message)}</Message>"
    body = f"<Response><Errors><Error>{error}</Error></Errors><RequestID>1</RequestID></Response>"
    return Response(body, 400 if message.startswith(NOT_SHARED) else _STATUSES.get(code, 400))


def account_of(request):
    is_other = f"Credential={OTHER_KEY}/" in request.headers["Authorization"]
    return OTHER_ACCOUNT if is_other else DEFAULT_ACCOUNT_ID


class Cloud:
    """The emulated EC2. If `boot` is set, each new instance is handed to it with its user data."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("ec2")
        self._backend = ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        # moto is not safe for threads.
        self._lock = threading.RLock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{self._server.port}"
        self.env = KEYS | {"AWS_ENDPOINT_URL": url, "NO_PROXY": "127.0.0.1", "no_proxy": "*"}
        self.client = boto3.client(
            "ec2",
            REGION,
            endpoint_url=url,
            aws_access_key_id="made-up",
            aws_secret_access_key="made-up-secret",
        )
        self.reset()
        defaults = {s["AvailabilityZone"]: s for s in self.client.describe_subnets()["Subnets"]}
        self.subnets = [defaults[zone]["SubnetId"] for zone in ZONES]

    def reset(self):
        with self._lock:
            self._backend.reservations.clear()
            self.requests, self.faults, self.boot = [], [], None
            # While `late`, new instances are unknown to every call but RunInstances.
            self.late, self._unlisted = False, set()
            # How many of the next launches succeed but lose their answer.
            self.answers_to_lose = 0
            self.page_size = None
            self.zone_down = None
            self.before_answering = lambda form: None
            self.consoles = defaultdict(str)
            self._tokens = {}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, action, code, message="Injected.", times=10**9, **where):
        with self._lock:
            self.faults.append(Fault(action, code, message, where, times))

    def heal(self):
        with self._lock:
            self.faults.clear()

    def catch_up(self):
        """List every instance again, including those that were launched while `late` was set."""
        with self._lock:
            self.late, self._unlisted = False, set()

    def sent(self, action):
        return [each for each in list(self.requests) if each["Action"] == action]

    def alive(self):
        with self._lock:
            return [each for each in self._backend.all_instances() if each.state != "terminated"]

    def end(self, ec2_id, code, message, stop=False):
        """Terminate or stop an instance with this state reason, as EC2 or its system would."""
        with self._lock:
            instance = self._backend.get_instance(ec2_id)
            if instance.state != "terminated":
                instance.stop() if stop else instance.terminate()
                instance.state_reason = StateReason(f"{code}: {message}", code)

    def power_off(self, ec2_id, machine):
        self.consoles[ec2_id] = machine.console
        self.end(ec2_id, "Client.InstanceInitiatedShutdown", "Instance shut down")

    def _serve(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        with self._lock:
            response = self._answer(request, request.form.to_dict())
        self.before_answering(request.form)
        return response(environ, start_response)

    def _answer(self, request, form):
        self.requests.append(form)
        action = form["Action"]
        for fault in self.faults:
            if fault.times and fault.action == action and fault.where.items() <= form.items():
                fault.times -= 1
                return refusal(fault.code, fault.message)
        if self._needs_zone_that_is_down(form):
            return refusal("InternalError", "An internal error has occurred")
        if action == "GetCallerIdentity":
            result = f"<{action}Result><Account>{account_of(request)}</Account></{action}Result>"
            return Response(f"<Answer>{result}</Answer>")
        if action == "RunInstances":
            return self._run(request, form)
        if action == "GetConsoleOutput":
            output = base64.b64encode(self.consoles[form["InstanceId"]].encode()).decode()
            return Response(f"<Answer><output>{output}</output></Answer>")
        if form.get("InstanceId.1") in self._unlisted:
            return refusal("InvalidInstanceID.NotFound", "The instance ID does not exist")
        if action == "DescribeInstances" and self.page_size:
            form = form | {"MaxResults": str(self.page_size)}
        with self._hiding(self._unlisted):
            response = self._forward(request, form)
        if action == "TerminateInstances" and self.boot:
            self.boot.pull_the_plug(form["InstanceId.1"])
        return response

    def _needs_zone_that_is_down(self, form):
        """True for a call on a machine or subnet in that zone, and for a list that has no ids."""
        if not self.zone_down:
            return False
        ids = [value for key, value in form.items() if key.startswith("InstanceId.")]
        there = {
            each.id
            for each in self._backend.all_instances()
            if each.placement.zone == self.zone_down
        }
        there.add(self.subnets[ZONES.index(self.zone_down)])
        is_whole_list = form["Action"] == "DescribeInstances" and not ids
        return is_whole_list or not there.isdisjoint([*ids, form.get("SubnetId")])

    def _run(self, request, form):
        """Answer RunInstances, idempotently by its client token.

        EC2 scopes a token to a zone. Here the subnet stands for the zone, as each is in a zone of
        its own.
        """
        if form.get("ImageId", IMAGE) != IMAGE:
            return refusal("InvalidAMIID.NotFound", f"The image id {form['ImageId']} is unknown")
        key = (form["ClientToken"], form.get("SubnetId"))
        if key in self._tokens:
            first, instance, answer = self._tokens[key]
            if first != form:
                return refusal("IdempotentParameterMismatch", "Arguments differ")
            if instance.state == "terminated":
                return refusal("IdempotentInstanceTerminated", "Its instance is terminated")
            return Response(answer)
        response = self._forward(request, form)
        if response.status_code != 200:
            return response
        instance = self._backend.all_instances()[-1]
        self._tokens[key] = (form, instance, response.get_data())
        if self.late:
            self._unlisted.add(instance.id)
        if self.boot:
            self.boot.start(instance.id, base64.b64decode(form["UserData"]))
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            return Response("<html>The gateway gave up</html>", 504)
        return response

    def _forward(self, request, form):
        headers = {"Authorization": request.headers["Authorization"]}
        headers["x-moto-account-id"] = account_of(request)
        answer = self._moto.test_client().post(
            "/", data=form, headers=headers, base_url=request.host_url
        )
        return Response(answer.get_data(), answer.status_code)

    @contextlib.contextmanager
    def _hiding(self, ec2_ids):
        reservations = self._backend.reservations
        keys = [key for key, each in reservations.items() if each.instances[0].id in ec2_ids]
        hidden = {key: reservations.pop(key) for key in keys}
        try:
            yield
        finally:
            reservations.update(hidden)
