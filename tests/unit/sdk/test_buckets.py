"""Tests the download of `s3://` and `gs://` URLs, through the real libraries.

One server on loopback stands for each store, token service and metadata service. tests/conftest.py
has taken away the real credentials and metadata addresses.
"""

import json
import subprocess
import sys
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from roost.runtime_env import RuntimeEnv
from roost.sdk.runtime_env import archives, downloads
from tests.support.files_server import FilesServer

S3, S3_PATH = "s3://code/a.whl", "/code/a.whl"
GS, GS_PATH = "gs://code/a.whl", "/download/storage/v1/b/code/o/a.whl?alt=media"
KEYS = {"AWS_ACCESS_KEY_ID": "ANN", "AWS_SECRET_ACCESS_KEY": "hush", "AWS_SESSION_TOKEN": "hush"}
ROLE = {"AccessKeyId": "ROLE", "SecretAccessKey": "hush", "Expiration": "2999-01-01T00:00:00Z"}
TOKEN = json.dumps({"access_token": "hush-token", "expires_in": 3600}).encode()
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def use(monkeypatch):
    """Give a function that sets variables."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def server(use, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    with FilesServer() as server:
        use(AWS_ENDPOINT_URL=server.url, API_ENDPOINT_OVERRIDE=server.url)
        # Whatever a library might ask of another host goes to a closed port.
        use(https_proxy="http://127.0.0.1:1", http_proxy="http://127.0.0.1:1", no_proxy="127.0.0.1")
        server.answers = {S3_PATH: (200, {}, b"wheel"), GS_PATH: (200, {}, b"wheel")}
        yield server


@pytest.fixture
def fetch(tmp_path):
    def fetched(url):
        archive = downloads.archive_at(RuntimeEnv(py_modules=[url]).py_modules()[0])
        downloads.unpack(archive, tmp_path / "out")
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    return fetched


@pytest.fixture
def failure(fetch):
    """Give a function that returns a download's error, which must name the URL and no secret."""

    def words(url):
        with pytest.raises(ValueError, match=f"cannot download {url}: ") as raised:
            fetch(url)
        assert "hush" not in str(raised.value)
        return str(raised.value)

    return words


@pytest.fixture
def google_key(server, use, tmp_path):
    """Give the node the key file of a made-up service account."""
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "ann@example.com", "project_id": "p"}
    account |= {"private_key": key.decode(), "token_uri": f"{server.url}/token"}
    (file := tmp_path / "key.json").write_text(json.dumps(account))
    use(GOOGLE_APPLICATION_CREDENTIALS=file)
    server.answers["/token"] = 200, JSON, TOKEN
    return file


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>hush</Message></Error>".encode()


def signer(server):
    return server.heard[-1]["Authorization"].partition("Credential=")[2].partition("/")[0]


def test_s3_signs_with_variables_and_takes_a_key_literally(server, use, fetch):
    use(**KEYS)
    server.answers["/code/a%20b/%3F%23/c%2B%2541.whl"] = 200, {}, b"odd"
    assert fetch("s3://code/a b/?#/c+%41.whl") == {"c+%41.whl": b"odd"}
    assert signer(server) == "ANN"


def test_s3_takes_keys_and_an_endpoint_from_a_profile(server, use, fetch, tmp_path, monkeypatch):
    keys, config = tmp_path / "credentials", tmp_path / "config"
    keys.write_text("[team]\naws_access_key_id = TEAM\naws_secret_access_key = hush")
    config.write_text(f"[profile team]\nendpoint_url = {server.url}")
    use(AWS_PROFILE="team", AWS_SHARED_CREDENTIALS_FILE=keys, AWS_CONFIG_FILE=config)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert fetch(S3) == {"a.whl": b"wheel"}
    assert signer(server) == "TEAM"


def test_s3_assumes_a_role_with_a_web_identity(server, use, fetch, failure, tmp_path):
    (token := tmp_path / "token").write_text("hush-identity")
    use(AWS_WEB_IDENTITY_TOKEN_FILE=token, AWS_ROLE_ARN="arn:aws:iam::123456789012:role/reader")
    use(AWS_DEFAULT_REGION="eu-west-1")
    refusal = "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
    server.answers["/"] = 403, {}, refusal.encode()
    assert "credentials could not be loaded (AccessDenied)" in failure(S3)

    fields = "".join(f"<{k}>{v}</{k}>" for k, v in (ROLE | {"SessionToken": "hush"}).items())
    result = "AssumeRoleWithWebIdentityResult"
    reply = f"<Response><{result}><Credentials>{fields}</Credentials></{result}></Response>"
    server.answers["/"] = 200, {}, reply.encode()
    assert fetch(S3) == {"a.whl": b"wheel"}
    assert signer(server) == "ROLE"
    assert parse_qs(server.posted[-1].decode())["WebIdentityToken"] == ["hush-identity"]


def test_s3_signs_with_the_role_of_a_container(server, use, fetch):
    use(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{server.url}/role")
    server.answers["/role"] = 200, {}, json.dumps(ROLE | {"Token": "hush"}).encode()
    assert fetch(S3) == {"a.whl": b"wheel"}
    assert signer(server) == "ROLE"


@pytest.mark.parametrize(("url", "path"), [(S3, S3_PATH), (GS, GS_PATH)])
def test_a_node_without_credentials_reads_only_what_is_public(server, fetch, failure, url, path):
    assert fetch(url) == {"a.whl": b"wheel"}
    assert [each["Authorization"] for each in server.heard] == [None]
    server.answers[path] = s3_error(403, "AccessDenied")
    assert "credentials, and the object is not public" in failure(url)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (s3_error(404, "NoSuchKey"), "no such object or bucket (HTTP 404 NoSuchKey). Upload"),
        (s3_error(403, "AccessDenied"), "grant s3:GetObject"),
        (s3_error(400, "ExpiredToken"), "credentials were refused (HTTP 400 ExpiredToken)"),
        (s3_error(409, "hush hush"), "the store answered HTTP 409"),
        ((200, {"Content-Length": 9}, b"cut"), "the request to 127.0.0.1:"),
    ],
    ids=["missing", "denied", "expired", "odd", "cut short"],
)
def test_a_failure_of_s3_has_a_fix(server, use, failure, answer, words):
    use(**KEYS)
    server.answers[S3_PATH] = answer
    assert words in failure(S3)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"AWS_PROFILE": "none"}, "could not be loaded (ProfileNotFound)"),
        ({"AWS_ACCESS_KEY_ID": "hush"}, "could not be loaded (PartialCredentialsError)"),
        ({"AWS_ENDPOINT_URL": "hush"}, "settings are not valid"),
    ],
)
def test_bad_aws_settings_are_named(server, use, failure, variables, words):
    use(**variables)
    assert words in failure(S3)


def test_gs_signs_with_a_key_file_and_takes_a_key_literally(
    server, google_key, use, fetch, tmp_path
):
    (netrc := tmp_path / "netrc").write_text("default login ann password other")
    use(NETRC=netrc)
    server.answers[GS_PATH.replace("a.whl", "a%20b%2Fc%2B%2541.whl")] = 200, {}, b"odd"
    assert fetch("gs://code/a b/c+%41.whl") == {"c+%41.whl": b"odd"}
    assert server.heard[-1]["Authorization"] == "Bearer hush-token"


@pytest.mark.parametrize("header", ["Bearer hush-token", None])
def test_gs_signs_as_the_service_account_of_the_machine_if_it_has_one(server, use, header):
    """This takes a new process, as the library reads the service's address when imported."""
    host, flavor = server.url.removeprefix("http://"), JSON | {"Metadata-Flavor": "Google"}
    use(NO_GCE_CHECK="false", GCE_METADATA_HOST=host, GCE_METADATA_IP=host)

    class Metadata(dict):
        def get(self, path, default):
            if "service-accounts" in path and not header:
                return 404, flavor, b""
            account = json.dumps({"email": "ann@example.com", "scopes": []}).encode()
            return super().get(path, (200, flavor, TOKEN if "/token" in path else account))

    server.answers = Metadata(server.answers)
    code = f"from roost.sdk.runtime_env import buckets; print(*buckets.read({GS!r}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "b'wheel'\n"
    assert server.heard[-1]["Authorization"] == header


def test_an_emulator_is_sent_no_credentials(server, google_key, use, fetch):
    use(STORAGE_EMULATOR_HOST=server.url.removeprefix("http://"))
    assert fetch(GS) == {"a.whl": b"wheel"}
    assert [each["Authorization"] for each in server.heard] == [None]


def test_a_failure_of_gs_has_a_fix(server, google_key, failure):
    fixes = {404: "no such object", 403: "grant storage.objects.get", 401: "were refused"}
    for status, words in fixes.items():
        server.answers[GS_PATH] = status, {}, b"hush"
        assert words in failure(GS)
    server.answers["/token"] = 400, JSON, b'{"error": "invalid_grant", "error_description": "hush"}'
    assert "could not be loaded (RefreshError)" in failure(GS)
    google_key.write_text("hush")
    assert "could not be loaded (DefaultCredentialsError)" in failure(GS)


@pytest.mark.parametrize(("url", "path"), [(S3, S3_PATH), (GS, GS_PATH)])
def test_a_busy_store_is_asked_again(server, fetch, url, path):
    class BusyOnce(dict):
        def get(self, path, default):
            return self[path] if len(server.heard) > 1 else s3_error(503, "SlowDown")

    server.answers = BusyOnce(server.answers)
    assert fetch(url) == {"a.whl": b"wheel"}


@pytest.mark.parametrize("url", [S3, GS])
def test_an_object_past_the_limit_is_refused(server, fetch, monkeypatch, url):
    monkeypatch.setattr(archives, "MAX_BYTES", 4)
    with pytest.raises(ValueError, match="larger than the limit"):
        fetch(url)


@pytest.mark.parametrize(
    "url", ["s3://code", "s3:///a.zip", "gs://code/a.tar.gz", "gs://code/a\n.zip", "s3://c/a.whl"]
)
def test_a_url_must_name_a_zip_file_in_a_bucket(url):
    with pytest.raises(ValueError, match=r"://BUCKET/KEY, and name a \.zip file"):
        RuntimeEnv(working_dir=url)
