"""Loading a detector contacts no host, apart from an announced download. A socket guard blocks and records attempts."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from adaptdet import InputError, load
from adaptdet.detectors import detr
from adaptdet.detectors.downloads import fetch_hub_files

FRAME = torch.zeros(64, 64, 3, dtype=torch.uint8)
COMMIT_HASH = "c" * 40
TOKEN = "hf_placeholder"


@pytest.fixture
def socket_guard(monkeypatch):
    """Permit downloads and the libraries' telemetry, and block every address that is not in `allowed`."""
    guard = SimpleNamespace(allowed=[], blocked=[])

    def wrap_with_guard(function, get_address):
        def call_if_allowed(*arguments, **options):
            if get_address(arguments) not in guard.allowed:
                guard.blocked.append(get_address(arguments))
                raise OSError("Blocked by the test's socket guard")
            return function(*arguments, **options)

        return call_if_allowed

    monkeypatch.setattr(socket, "getaddrinfo", wrap_with_guard(socket.getaddrinfo, lambda arguments: arguments[:2]))
    for name in ("connect", "connect_ex", "sendto"):
        method = wrap_with_guard(getattr(socket.socket, name), lambda arguments: arguments[-1])
        monkeypatch.setattr(socket.socket, name, method)
    monkeypatch.delenv("ADAPTDET_OFFLINE")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return guard


@pytest.fixture
def hub_requests(socket_guard, tmp_path, monkeypatch):
    """Serve a mock hub on the loopback interface, and return the list of the requests that it receives."""
    requests = []

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(SimpleNamespace(path=self.path, headers=self.headers))
            is_refused = "/private/" in self.path and "Authorization" not in self.headers
            self.send_response(401 if is_refused else 200)
            if is_refused:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT_HASH)
            self.send_header("ETag", '"etag"')
            self.send_header("Content-Length", "2")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        socket_guard.allowed.append(server.server_address)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "*")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield requests
        server.shutdown()
        huggingface_hub.close_session()


def test_cached_detr_loads_and_runs_without_network(socket_guard):
    if not isinstance(
        huggingface_hub.try_to_load_from_cache(detr.REPOSITORY, "model.safetensors", revision=detr.REVISION), str
    ):
        pytest.skip("needs DETR-R50 in Hugging Face's cache")
    detr.load_pretrained.cache_clear()
    threads = set(threading.enumerate())
    load("detr", zoom=1.0).detect(FRAME)
    assert socket_guard.blocked == []
    assert not [thread for thread in set(threading.enumerate()) - threads if "conversion" in thread.name]


def test_model_with_named_timm_backbone_loads_without_network(socket_guard, tmp_path):
    """transformers 4 saved fine-tuned DETRs with this config, for which transformers 5 looks the backbone up online."""
    import transformers

    backbone = {"backbone": "test_resnet", "backbone_kwargs": {"in_chans": 3, "out_indices": [1, 2, 3, 4]}}
    config = transformers.DetrConfig(
        backbone="test_resnet", d_model=32, encoder_layers=1, decoder_layers=1, id2label={0: "person"}
    )
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path)
    transformers.DetrImageProcessor(do_resize=False).save_pretrained(tmp_path)
    saved_config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved_config | backbone | {"backbone_config": None}))
    assert load(f"hf:{tmp_path}").detect(FRAME).boxes.shape[1] == 4
    assert socket_guard.blocked == []


def test_public_download_is_announced_anonymous_and_made_once(socket_guard, hub_requests, caplog):
    directory = fetch_hub_files("owner/public", ["config.json"])
    assert (directory / "config.json").read_text() == "{}"
    assert "Downloading owner/public/config.json from http://127.0.0.1" in caplog.text
    assert {request.path for request in hub_requests} == {"/owner/public/resolve/main/config.json"}
    for request in hub_requests:
        assert "Authorization" not in request.headers
        assert "torch" not in request.headers["User-Agent"]
    hub_requests.clear()
    assert fetch_hub_files("owner/public", ["config.json"]) == directory
    assert hub_requests == socket_guard.blocked == []
    assert not constants.HF_HUB_DISABLE_TELEMETRY  # The user's own configuration is restored.


def test_token_is_sent_only_after_anonymous_request_is_refused(hub_requests):
    assert fetch_hub_files("owner/private", ["config.json"]).name == COMMIT_HASH
    assert "Authorization" not in hub_requests[0].headers
    assert hub_requests[-1].headers["Authorization"] == f"Bearer {TOKEN}"


@pytest.mark.parametrize("name", ["detr", "hf:owner/public", "torchvision:ssdlite320_mobilenet_v3_large"])
def test_offline_mode_forbids_download(name, socket_guard, hub_requests, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTDET_OFFLINE", "1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    detr.load_pretrained.cache_clear()
    with pytest.raises(InputError, match="ADAPTDET_OFFLINE is set"):
        load(name)
    assert hub_requests == socket_guard.blocked == []


@pytest.mark.parametrize("package", ["adaptdet", "adaptdet_runtime"])
def test_onnx_runtime_telemetry_is_disabled_before_its_import(package):
    """ONNX Runtime uploads from native code, which a socket guard cannot intercept, so this checks its switch."""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    program = f"import os, sys, {package}; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["1", "False"]
