"""Tests the download of a runtime environment's zip file, from a server on loopback."""

import base64
import ssl

import pytest

from roost.runtime_env import RuntimeEnv
from roost.sdk.runtime_env import archives, downloads
from tests.support.certificates import Authority
from tests.support.files_server import FilesServer
from tests.support.packages import zip_of


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server():
    with FilesServer() as server:
        yield server


def zipped(tmp_path, files):
    return zip_of(tmp_path / "made.zip", files).read_bytes()


def fetch(url, tmp_path):
    downloads.unpack(downloads.archive_at(url), folder := tmp_path / "out")
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["repo-main/app.py", "repo-main/lib/a.py"], ["app.py", "lib/a.py"]),
        (["repo/app.py", "__MACOSX/repo/._app.py"], ["app.py"]),
        (["app.py", "lib/a.py"], ["app.py", "lib/a.py"]),
        (["app.py"], ["app.py"]),
    ],
)
def test_a_lone_top_folder_stands_for_the_archive(server, tmp_path, names, found):
    server.answers["/a.zip"] = 200, {}, zipped(tmp_path, dict.fromkeys(names, ""))
    assert fetch(f"{server.url}/a.zip", tmp_path) == found


def test_a_password_goes_to_the_first_address_only(server, tmp_path):
    server.answers["/a.whl"] = 302, {"Location": "/b.whl"}, b""
    server.answers["/b.whl"] = 200, {}, b"wheel"
    assert fetch(server.url.replace("//", "//ann:p%40ss@") + "/a.whl", tmp_path) == ["a.whl"]
    given = [headers["Authorization"] for headers in server.heard]
    assert given == [f"Basic {base64.b64encode(b'ann:p@ss').decode()}", None]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((404, {}, b""), r"cannot download a.zip from 127.0.0.1:\d+: HTTP 404"),
        ((200, {"Content-Length": 2**40}, b""), "larger than the limit"),
        ((200, {"Content-Length": None}, bytes(3 * 2**20)), "larger than the limit of 1 MiB"),
        ((200, {"Content-Length": 9}, b"cut"), "ended early"),
    ],
    ids=["missing", "stated too large", "too large", "cut short"],
)
def test_a_failure_is_named_without_secrets(server, tmp_path, monkeypatch, answer, words):
    monkeypatch.setattr(archives, "MAX_BYTES", 2**20)
    server.answers["/a.zip?key=hush"] = answer
    with pytest.raises(ValueError, match=words) as raised:
        fetch(server.url.replace("//", "//ann:hush@") + "/a.zip?key=hush", tmp_path)
    assert "hush" not in str(raised.value)


def test_a_path_outside_the_folder_is_refused(server, tmp_path):
    server.answers["/a.zip"] = 200, {}, zipped(tmp_path, {"../evil.py": ""})
    with pytest.raises(ValueError, match="outside its folder"):
        fetch(f"{server.url}/a.zip", tmp_path)


def test_https_checks_the_certificate_and_never_falls_back(server, tmp_path, monkeypatch):
    issued = Authority(tmp_path).issue("files")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(issued.cert, issued.key)
    with FilesServer(context) as secure:
        secure.answers["/a.zip"] = 200, {}, zipped(tmp_path, {"app.py": ""})
        secure.answers["/b.zip"] = 302, {"Location": f"{server.url}/b.zip"}, b""
        with pytest.raises(ValueError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch(f"{secure.url}/a.zip", tmp_path)
        monkeypatch.setenv("SSL_CERT_FILE", str(issued.ca))
        with pytest.raises(ValueError, match="redirects from https to http"):
            fetch(f"{secure.url}/b.zip", tmp_path)
        assert fetch(f"{secure.url}/a.zip", tmp_path) == ["app.py"]
    assert not server.heard


@pytest.mark.parametrize("rest", ["/a.tar.gz", "/a b.zip", "", "/?a.zip"])
def test_a_url_must_name_a_zip_file(server, rest):
    with pytest.raises(ValueError, match=r"must name a \.zip file"):
        RuntimeEnv(working_dir=server.url + rest)
