"""Turns botocore's exceptions into `CloudError`: a kind to branch on, and a fix for the user."""

import re

from botocore import exceptions
from botocore.parsers import ResponseParserError

from roost_autoscaler.providers.cloud.errors import CONFIG_FIX, CloudError, ErrorKind, quoted

NO_REGION_FIX = "Set provider.region, as in us-west-2"
CAPACITY_FIX = "Add subnets in other zones, or another node type that can hold the work"

_CREDENTIALS_FIX = (
    "Give the head a role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
_RENEW_FIX = "Renew or correct the head's AWS credentials, and check its clock"
_NETWORK_FIX = "Check provider.region, the head's network and proxy, and AWS_ENDPOINT_URL if set"
_IMAGE_FIX = "Set node_config.ImageId to a Linux image with cloud-init that is in provider.region"
_NOT_SHARED_FIX = "Use an image and snapshots that this account owns, or that are shared with it"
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
    ("Idempotent.*", ErrorKind.ALREADY_USED, "The next launch has another client token"),
    (r"InvalidInstanceID\.NotFound", ErrorKind.NOT_READY, "It is ended once EC2 lists it"),
    (
        r"AuthFailure\.ServiceLinkedRoleCreationNotPermitted",
        ErrorKind.REFUSED,
        "Have an administrator run `aws iam create-service-linked-role --aws-service-name "
        "spot.amazonaws.com`, once for the account",
    ),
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
    ("InvalidAMI.*", ErrorKind.REFUSED, _IMAGE_FIX),
    ("Ssm.*", ErrorKind.REFUSED, f"{_IMAGE_FIX}, or allow the head ssm:GetParameters"),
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
    ((exceptions.ParamValidationError,), ErrorKind.REFUSED, CONFIG_FIX),
    ((exceptions.InvalidRegionError,), ErrorKind.REFUSED, NO_REGION_FIX),
)
# What is cut from messages: an encoded message, a list of every parameter, or a proxy's page that
# may echo the request.
_NOISE = re.compile(
    r"Encoded authorization failure message:.*|, must be one of: [^\n]*|, invalid XML received.*",
    re.DOTALL,
)

# This error has no class or code of its own, so it is matched by its text. The rest of that text is
# never shown, as it quotes the header, which holds a session token or a signature.
_BAD_HEADER = "Invalid header value"


def explain(action: str, error: Exception) -> CloudError:
    """Classify an exception from `action`, which is named as in an IAM policy: ec2:RunInstances."""
    if isinstance(error, exceptions.ClientError):
        details = error.response.get("Error", {})
        code = details.get("Code", "")
        problem = f"{action} failed with {code}: {_brief(details.get('Message') or '')}"
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        # Bad credentials have the same code, and the status 401.
        if (code, status) == ("AuthFailure", 400):
            return CloudError(ErrorKind.REFUSED, problem, _NOT_SHARED_FIX)
        for pattern, kind, fix in _BY_CODE:
            if re.fullmatch(pattern, code):
                return CloudError(kind, problem, fix)
        if status >= 500:
            return CloudError(
                ErrorKind.UNANSWERED, problem, "If it lasts, see the AWS Health Dashboard"
            )
        return CloudError(ErrorKind.REFUSED, problem, CONFIG_FIX)
    if _BAD_HEADER in str(error):
        problem = f"cannot call {action}: the AWS credentials have a line break in them"
        return CloudError(
            ErrorKind.CREDENTIALS, problem, "Remove it, as from a file saved on Windows"
        )
    problem = f"cannot call {action}: {_brief(str(error))}"
    for classes, kind, fix in _BY_CLASS:
        if isinstance(error, classes):
            return CloudError(kind, problem, fix)
    # The rest come from finding credentials: single sign-on, a helper program, a config file.
    return CloudError(ErrorKind.CREDENTIALS, problem, _RENEW_FIX)


def _brief(message: str) -> str:
    return quoted(_NOISE.sub("", message))
