"""Reads an object from S3 or Google Cloud Storage, with the node's own credentials.

`downloads` calls it, on a node. Each cloud's own library finds the credentials, and a
node that has none asks as anyone may, for a public object. No error repeats a library's words
about credentials or a server's reply, as those may quote a secret.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

_TIMEOUT_S = 60.0
_ATTEMPTS = 3
_BLOCK_BYTES = 2**20
_GOOGLE_ENDPOINT = "https://storage.googleapis.com"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# S3 answers these with status 400 or 403, where Google answers 401.
_BAD_CREDENTIALS = (
    *("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"),
    "TokenRefreshRequired",
)


class _Cloud(NamedTuple):
    """What an error says of one cloud."""

    name: str
    permission: str
    sources: str


_AWS = _Cloud(
    "AWS",
    "s3:GetObject",
    "an instance role, a service account's role, AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY",
)
_GOOGLE = _Cloud(
    "Google", "storage.objects.get", "a service account, or GOOGLE_APPLICATION_CREDENTIALS"
)


def read(url: str) -> Iterator[bytes]:
    """Yield the content at a checked `s3://` or `gs://` URL. Raises ValueError with a fix."""
    scheme, _, bucket, key = url.split("/", 3)
    try:
        yield from (_read_s3 if scheme == "s3:" else _read_gs)(bucket, key)
    except _Unread as error:
        raise ValueError(f"cannot download {url}: {error}") from None


class _Unread(Exception):
    """Why an object could not be read, and the fix."""


def _read_s3(bucket: str, key: str) -> Iterator[bytes]:
    import botocore.session
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import ClientError

    with _loading_credentials(_AWS):
        session = botocore.session.Session()
        if credentials := session.get_credentials():
            # A role is assumed only on first use.
            credentials.get_frozen_credentials()
    config = Config(
        signature_version=None if credentials else UNSIGNED,
        connect_timeout=_TIMEOUT_S,
        read_timeout=_TIMEOUT_S,
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
    )
    try:
        client: Any = session.create_client("s3", config=config)
    except Exception as error:
        raise _Unread(
            f"the node's AWS settings are not valid ({_name_of(error)}). Check its region and "
            "AWS_ENDPOINT_URL"
        ) from None
    with _reaching(client.meta.endpoint_url), contextlib.closing(client):
        try:
            body = client.get_object(Bucket=bucket, Key=key)["Body"]
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise _refusal(_AWS, status, _name_of(error), bool(credentials)) from None
        with contextlib.closing(body):
            yield from body.iter_chunks(_BLOCK_BYTES)


def _read_gs(bucket: str, key: str) -> Iterator[bytes]:
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3.util import Retry

    # Google's storage clients read the same two variables, and send an emulator no credentials.
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    endpoint = emulator or os.environ.get("API_ENDPOINT_OVERRIDE") or _GOOGLE_ENDPOINT
    if "://" not in endpoint:
        endpoint = f"{'http' if emulator else 'https'}://{endpoint}"
    with _loading_credentials(_GOOGLE):
        headers = {} if emulator else _google_headers()
    url = f"{endpoint.rstrip('/')}/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}?alt=media"
    retry = Retry(
        _ATTEMPTS - 1, backoff_factor=0.5, status_forcelist=_PASSING_STATUSES, raise_on_status=False
    )
    with _reaching(endpoint), requests.Session() as session:
        session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(max_retries=retry))
        # With no `auth`, an entry in ~/.netrc would replace the token.
        session.auth = lambda request: request
        with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S) as reply:
            if reply.status_code != 200:
                raise _refusal(_GOOGLE, reply.status_code, "", bool(headers))
            yield from reply.iter_content(_BLOCK_BYTES)


def _google_headers() -> dict[str, str]:
    """Return the headers that carry the default credentials, or none if the node has none."""
    import google.auth
    from google.auth import compute_engine
    from google.auth.exceptions import DefaultCredentialsError, RefreshError
    from google.auth.transport.requests import Request

    library: Any = google.auth
    try:
        credentials, _ = library.default(scopes=[_GOOGLE_SCOPE])
    except DefaultCredentialsError:
        # The library raises the same for a file that is missing or broken.
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return {}
    try:
        credentials.refresh(Request())
    except RefreshError:
        # The library gives every Google machine credentials, even one with no service account.
        if not isinstance(credentials, compute_engine.Credentials):
            raise
        return {}
    headers: dict[str, str] = {}
    credentials.apply(headers)
    return headers


@contextlib.contextmanager
def _loading_credentials(cloud: _Cloud) -> Iterator[None]:
    """Explain a failure to get credentials. Their many sources raise errors of any class."""
    try:
        yield
    except Exception as error:
        raise _Unread(
            f"the node's {cloud.name} credentials could not be loaded ({_name_of(error)}). "
            f"Check where it gets them: {cloud.sources}"
        ) from None


@contextlib.contextmanager
def _reaching(endpoint: str) -> Iterator[None]:
    """Explain a failure to get a whole reply, from any of the layers beneath a library."""
    try:
        yield
    except _Unread:
        raise
    except Exception as error:
        host = endpoint.partition("://")[2].rpartition("@")[2].partition("/")[0]
        raise _Unread(
            f"the request to {host} failed ({_name_of(error)}). Check that the node can reach it, "
            "and trusts its certificate"
        ) from None


def _name_of(error: Exception) -> str:
    """Return the code in AWS's reply, if the error has one, and otherwise the error's class."""
    reply = getattr(error, "response", None)
    code = reply.get("Error", {}).get("Code") if isinstance(reply, dict) else None
    return code if code and re.fullmatch(r"[\w.]{1,64}", code) else type(error).__name__


def _refusal(cloud: _Cloud, status: int, code: str, has_credentials: bool) -> _Unread:
    """Return the error for a reply other than the object."""
    answer = f"HTTP {status} {code}" if code[:1].isalpha() else f"HTTP {status}"
    if status == 404:
        return _Unread(f"there is no such object or bucket ({answer}). Upload it, or fix the URL")
    if status in (401, 403) and not has_credentials:
        return _Unread(
            f"the node has no {cloud.name} credentials, and the object is not public ({answer}). "
            f"Give the node {cloud.sources}"
        )
    if status == 401 or code in _BAD_CREDENTIALS:
        return _Unread(f"the node's {cloud.name} credentials were refused ({answer}). Renew them")
    if status == 403:
        # Whoever may not list a bucket is not told what it lacks.
        return _Unread(
            f"the node may not read it ({answer}). Check that it exists, and grant "
            f"{cloud.permission} on it to the node's {cloud.name} identity"
        )
    fix = "Try again later" if status in _PASSING_STATUSES else "Check the object and the endpoint"
    return _Unread(f"the store answered {answer}. {fix}")
