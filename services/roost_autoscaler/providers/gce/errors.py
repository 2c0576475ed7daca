"""Turns the errors of Google's libraries, and those inside operations, into `CloudError`."""

import re

from google.api_core.exceptions import GoogleAPICallError
from google.auth import exceptions as auth_exceptions
from google.cloud.compute_v1 import Operation

from roost_autoscaler.providers.cloud.errors import CONFIG_FIX, CloudError, ErrorKind, quoted

ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE"
CAPACITY_FIX = (
    "List more zones in provider.availability_zone, or add another node type that can hold the work"
)

_CREDENTIALS_FIX = (
    "Give the head a service account, set GOOGLE_APPLICATION_CREDENTIALS to the path of a key "
    "file, or run `gcloud auth application-default login`"
)
_RENEW_FIX = "Renew or correct the head's Google credentials, and check its clock"
_NETWORK_FIX = f"Check the head's network and proxy, and {ENDPOINT_VARIABLE} if set"
_RATE_FIX = "Ask Google for a higher request rate, or slow down the project's other callers"
_ROLES_FIX = "Grant it to the head's credentials: docs/providers/gce.md lists what they need"
# The kind and fix for each code. An operation spells it QUOTA_EXCEEDED and a call quotaExceeded, so
# it is matched in lower case with no underscores. The first pattern that matches it whole wins.
_BY_CODE = (
    (
        # The last is what a spot machine gives that is preempted while it is being created.
        ".*resourcepoolexhausted.*|insufficientcapacity|unsupportedoperation",
        ErrorKind.NO_CAPACITY,
        CAPACITY_FIX,
    ),
    (".*ratelimitexceeded|resourceoperationrateexceeded", ErrorKind.THROTTLED, _RATE_FIX),
    (
        "quotaexceeded",
        ErrorKind.REFUSED,
        "Raise that quota under IAM & Admin > Quotas in the Cloud console, or lower max_workers",
    ),
    ("ipspaceexhausted.*", ErrorKind.REFUSED, "Widen the subnetwork's range, or name another"),
    ("resourcenotready", ErrorKind.NOT_READY, "It is tried again"),
    ("(resource)?alreadyexists", ErrorKind.ALREADY_USED, "Delete it, if nothing needs it"),
    (
        "accessnotconfigured|servicedisabled",
        ErrorKind.REFUSED,
        "Run `gcloud services enable compute.googleapis.com`, and check the project's billing",
    ),
    (
        "serviceaccountaccessdenied",
        ErrorKind.REFUSED,
        "Grant the head's credentials roles/iam.serviceAccountUser on that service account",
    ),
    (
        "insufficientpermissions|accesstokenscopeinsufficient",
        ErrorKind.REFUSED,
        "Give the head's machine the access scope cloud-platform",
    ),
    (
        "conditionnotmet",
        ErrorKind.REFUSED,
        "Change node_config to meet that policy. With networkInterfaces that have no "
        "accessConfigs, a machine has no external address",
    ),
)
_BY_STATUS = {
    401: (ErrorKind.CREDENTIALS, _RENEW_FIX),
    403: (ErrorKind.REFUSED, _ROLES_FIX),
    404: (ErrorKind.NOT_FOUND, "Create it, or name one that exists"),
    429: (ErrorKind.THROTTLED, _RATE_FIX),
}
# The library puts the method and URL before the server's message.
_REQUEST_LINE = re.compile(r"^[A-Z]+ \S+: ")


def explain(action: str, error: Exception) -> CloudError:
    """Classify an exception from `action`, which is named as in the API: instances.insert."""
    if isinstance(error, GoogleAPICallError):
        # A body that is not Google's may be a proxy's page that echoes the request's headers.
        message = _REQUEST_LINE.sub("", error.message) if error.errors else "no reason is given"
        code = error.errors[0].get("reason", "") if error.errors else ""
        return _classified(action, int(error.code or 0), code, message)
    cannot = f"cannot call {action}"
    if isinstance(error, auth_exceptions.DefaultCredentialsError):
        # The library quotes the variable, in which someone may have put the key itself.
        problem = f"{cannot}: the head's Google credentials are missing or cannot be read"
        return CloudError(ErrorKind.CREDENTIALS, problem, _CREDENTIALS_FIX)
    if isinstance(error, auth_exceptions.RefreshError):
        # Its second argument is the token service's whole reply, which may hold a token.
        problem = f"{cannot}: {quoted(str(next(iter(error.args), '')))}"
        return CloudError(ErrorKind.CREDENTIALS, problem, _RENEW_FIX)
    return CloudError(ErrorKind.UNANSWERED, f"{cannot}: {quoted(str(error))}", _NETWORK_FIX)


def error_of(operation: Operation) -> CloudError | None:
    """Return why an operation failed, or None if it has not."""
    if not operation.error.errors:
        return None
    first, action = operation.error.errors[0], f"instances.{operation.operation_type}"
    return _classified(action, operation.http_error_status_code, first.code, first.message)


def _classified(action: str, status: int, code: str, message: str) -> CloudError:
    problem = f"{action} failed with {code or status}: {quoted(message)}"
    for pattern, kind, fix in _BY_CODE:
        if re.fullmatch(pattern, code.lower().replace("_", "")):
            return CloudError(kind, problem, fix)
    if status >= 500:
        return CloudError(ErrorKind.UNANSWERED, problem, "If it lasts, see Google Cloud's status")
    kind, fix = _BY_STATUS.get(status, (ErrorKind.REFUSED, CONFIG_FIX))
    return CloudError(kind, problem, fix)
