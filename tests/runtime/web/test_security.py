import base64
import os

import pytest
from web_support import CLIP, Server

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.web import security
from adaptdet_runtime.web.arguments import PASSWORD_VARIABLE
from adaptdet_runtime.web.security import AccessPolicy
from adaptdet_runtime.web.server import API_ROUTES

PASSWORD = "correct hörse"
ROUTES = [("GET", "/"), ("GET", "/metrics"), ("GET", "/static/main.js"), ("GET", "/missing")]
ROUTES += [(method, f"/api/{path}") for method, path, _ in API_ROUTES]


def make_authorization(password):
    return {"Authorization": f"Basic {base64.b64encode(f'anyone:{password}'.encode()).decode()}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("open")) as server:
        yield server


@pytest.fixture
def protected_server(tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\n", encoding="utf-8")
    with Server(tmp_path, password_file=tmp_path / "password") as server:
        yield server


@pytest.mark.parametrize(
    ("address", "allowed_hosts"), [("0.0.0.0:80", []), ("[::]:80", []), ("192.0.2.1:80", []), ("80", ["shop.example"])]
)
def test_public_address_requires_password(address, allowed_hosts, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    with pytest.raises(InputError, match="needs a password"):
        AccessPolicy.from_options(address, None, allowed_hosts)
    monkeypatch.setenv(PASSWORD_VARIABLE, "short")
    with pytest.raises(InputError, match="8 to"):
        AccessPolicy.from_options(address, None, allowed_hosts)
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    assert PASSWORD not in repr(AccessPolicy.from_options(address, None, allowed_hosts))


def test_port_alone_binds_loopback():
    assert AccessPolicy.from_options("8080").host == "127.0.0.1"


def test_every_route_requires_password(protected_server):
    assert {protected_server.send_request(*route).status for route in ROUTES} == {401}
    assert protected_server.send_request("GET", "/metrics", headers=make_authorization(PASSWORD)).status == 200


def test_wrong_passwords_cause_temporary_lockout(protected_server, monkeypatch):
    attempts = [make_authorization("wrong")] * 4 + [{"Authorization": "Basic é"}, make_authorization(PASSWORD)]
    assert [protected_server.send_request("GET", "/", headers=headers).status for headers in attempts] == [401] * 5 + [
        429
    ]
    monkeypatch.setattr(security, "LOCKOUT_SECONDS", 0)
    assert protected_server.send_request("GET", "/", headers=make_authorization(PASSWORD)).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "foreign.example"},
        {"Host": "127.0.0.1.foreign.example:8080"},
        {"Origin": "http://foreign.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"},
    ],
)
def test_foreign_host_or_origin_is_refused_on_every_route(headers, server):
    assert {server.send_request(*route, headers=headers).status for route in ROUTES} == {403}


def test_link_from_another_site_opens_page_with_security_headers(server):
    response = server.send_request("GET", "/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})
    assert response.status == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert "unsafe" not in response.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Content-Length": str(10**10)}, 413),
        ({"Transfer-Encoding": "chunked"}, 411),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_body_is_refused_before_it_is_sent(headers, expected_status, server):
    assert server.send_request("POST", "/api/cameras", headers=headers).status == expected_status


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"[" * 50_000, b'{"name": "\\ud800", "source": "camera:9"}', b'{"name": NaN}', b'{"source": 3}'],
    ids=range(6),
)
def test_malformed_body_gives_400(body, server):
    assert server.send_request("POST", "/api/cameras", body).status == 400


def test_source_must_be_stream_or_video_file(server, tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    (tmp_path / "link.mp4").symlink_to(tmp_path / "notes.txt")
    os.mkfifo(tmp_path / "pipe.mp4")
    sources = [
        tmp_path / name for name in ("notes.txt", "link.mp4", "pipe.mp4", "missing.mp4", "", "x" * 5000 + ".mp4")
    ]
    sources += [f"file://{tmp_path}/notes.txt", f"camera:{tmp_path}/notes.txt", f"concat:{CLIP}", "a\0.mp4", ""]
    sources += ["rtsp://127.0.0.1:1/${PATH}"]
    config_text = server.config_path.read_text()
    for source in sources:
        assert server.send_request("POST", "/api/cameras", {"name": "door", "source": str(source)}).status == 400, (
            source
        )
    assert server.config_path.read_text() == config_text


def test_static_route_stays_in_its_directory(server):
    assert server.send_request("GET", "/static/../server.py").status == 404
