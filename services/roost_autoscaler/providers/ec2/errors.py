"""Turns botocore's exceptions into `Ec2Error`: a kind to branch on, and a fix for the user."""

import re
from enum import Enum, auto

from botocore import exceptions
from botocore.parsers import ResponseParserError

from roost_autoscaler.providers.interface import ProviderError


class ErrorKind(Enum):
    """What an error means for the caller, and so whether it retries, moves on or fails."""

    # The subnet or zone has no capacity, and another may.
    NO_CAPACITY = auto()
    THROTTLED = auto()
    # The request may or may not have had its effect.
    UNANSWERED = auto()
    # One part of EC2 has given out an id that another has not heard of yet.
    NOT_YET_KNOWN = auto()
    # An earlier request had this client token, and cannot be repeated.
    TOKEN_SPENT = auto()
    DRY_RUN_PASSED = auto()
    CREDENTIALS = auto()
    REFUSED = auto()


class Ec2Error(ProviderError):
    """A failed call to AWS. `problem` is its message without the fix."""

    def __init__(self, kind: ErrorKind, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.kind, self.problem = kind, problem


NO_IMAGE_FIX = "Set node_config.ImageId to a Linux image with cloud-init"
NO_REGION_FIX = "Set provider.region, as in us-west-2"
CAPACITY_FIX = "Add subnets in other zones, or another node type that can hold the work"

_MAX_QUOTED_CHARS = 400
_CREDENTIALS_FIX = (
    "Give the head a role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
_RENEW_FIX = "Renew or correct the head's AWS credentials, and check its clock"
_NETWORK_FIX = "Check provider.region, the head's network and proxy, and AWS_ENDPOINT_URL if set"
_CONFIG_FIX = "Correct the type's node_config"
# The kind and fix for EC2's error codes. The first pattern that matches the whole code wins.
_BY_CODE = (
    ("DryRunOperation", ErrorKind.DRY_RUN_PASSED, ""),
    (
        "RequestLimitExceeded|RequestResourceCountExceeded|.*Throttl.*",
        ErrorKind.THROTTLED,
        "Ask AWS for a higher request rate, or slow down the account's other callers",
    ),
    (
        "Insufficient.*Capacity.*|InsufficientFreeAddressesInSubnet|UnfulfillableCapacity"
        "|ReservationCapacityExceeded|Unsupported",
        ErrorKind.NO_CAPACITY,
        CAPACITY_FIX,
    ),
    ("SpotMaxPriceTooLow", ErrorKind.NO_CAPACITY, "Raise or remove SpotOptions.MaxPrice"),
    (
        ".*LimitExceeded|MaxSpotInstanceCountExceeded",
        ErrorKind.REFUSED,
        "Raise the account's quota for this region in Service Quotas, or lower max_workers",
    ),
    ("Idempotent.*", ErrorKind.TOKEN_SPENT, "The next launch has another client token"),
    (r"InvalidInstanceID\.NotFound", ErrorKind.NOT_YET_KNOWN, "It is ended once EC2 lists it"),
    (
        "AuthFailure|ExpiredToken.*|RequestExpired|InvalidClientTokenId|SignatureDoesNotMatch",
        ErrorKind.CREDENTIALS,
        _RENEW_FIX,
    ),
    (
        "UnauthorizedOperation|AccessDenied.*",
        ErrorKind.REFUSED,
        "Allow it in the IAM policy of the head's credentials: "
        "docs/providers/ec2.md has the least policy",
    ),
    (
        "OptInRequired|PendingVerification|Blocked",
        ErrorKind.REFUSED,
        "Enable the region or accept the image's terms in the AWS console, or ask AWS support",
    ),
    (
        "OperationNotPermitted",
        ErrorKind.REFUSED,
        "Turn off the instance's termination protection, or whatever else this names",
    ),
    # A bare HTTP status, which is not from EC2 itself.
    ("[0-9]*", ErrorKind.UNANSWERED, _NETWORK_FIX),
    ("InvalidAMI.*", ErrorKind.REFUSED, f"{NO_IMAGE_FIX} that is in provider.region"),
    (
        r".*\.NotFound.*",
        ErrorKind.REFUSED,
        "Create it in provider.region, or name one that is there",
    ),
)
_BY_CLASS = (
    (
        (exceptions.NoCredentialsError, exceptions.PartialCredentialsError),
        ErrorKind.CREDENTIALS,
        _CREDENTIALS_FIX,
    ),
    ((exceptions.ProfileNotFound,), ErrorKind.CREDENTIALS, "Set AWS_PROFILE to one that exists"),
    (
        (exceptions.ConnectionError, exceptions.HTTPClientError, ResponseParserError),
        ErrorKind.UNANSWERED,
        _NETWORK_FIX,
    ),
    ((exceptions.ParamValidationError,), ErrorKind.REFUSED, _CONFIG_FIX),
    ((exceptions.InvalidRegionError,), ErrorKind.REFUSED, NO_REGION_FIX),
)
# What is cut from messages: an encoded message, a list of every parameter, or a proxy's page that
# may echo the request.
_NOISE = re.compile(
    r"Encoded authorization failure message:.*|, must be one of: [^\n]*|, invalid XML received.*",
    re.DOTALL,
)

_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
# This error has no class or code of its own, so it is matched by its text. The rest of that text is
# never shown, as it quotes the header, which holds a session token or a signature.
_BAD_HEADER = "Invalid header value"


def explain(action: str, error: Exception) -> Ec2Error:
    """Classify an exception from `action`, which is named as in an IAM policy: ec2:RunInstances."""
    if isinstance(error, exceptions.ClientError):
        details = error.response.get("Error", {})
        code = details.get("Code", "")
        problem = f"{action} failed with {code}: {_brief(details.get('Message') or '')}"
        for pattern, kind, fix in _BY_CODE:
            if re.fullmatch(pattern, code):
                return Ec2Error(kind, problem, fix)
        if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500:
            return Ec2Error(
                ErrorKind.UNANSWERED, problem, "If it lasts, see the AWS Health Dashboard"
            )
        return Ec2Error(ErrorKind.REFUSED, problem, _CONFIG_FIX)
    if _BAD_HEADER in str(error):
        problem = f"cannot call {action}: the AWS credentials have a line break in them"
        return Ec2Error(
            ErrorKind.CREDENTIALS, problem, "Remove it, as from a file saved on Windows"
        )
    problem = f"cannot call {action}: {_brief(_URL_PASSWORD.sub('', str(error)))}"
    for classes, kind, fix in _BY_CLASS:
        if isinstance(error, classes):
            return Ec2Error(kind, problem, fix)
    # The rest come from finding credentials: single sign-on, a helper program, a config file.
    return Ec2Error(ErrorKind.CREDENTIALS, problem, _RENEW_FIX)


def _brief(message: str) -> str:
    """Shorten a message, so that the fix after it is not cut off in the log."""
    return " ".join(_NOISE.sub("", message).split())[:_MAX_QUOTED_CHARS].rstrip(".")
