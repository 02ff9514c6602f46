import pytest
from web_support import CLIP, MODEL, ZONE, Server, find_free_port, run_webhook, wait_until

from adaptdet_runtime.alerts import webhook
from adaptdet_runtime.cli import main


def write_alert(server, name):
    server.service.write_event("door", "alert", {"name": name, "message": "Look."})


def test_server_error_is_retried_and_redirect_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_DELAYS", [0.01] * 5)
    with run_webhook(503, 500, 200, 307) as (url, requests), Server(tmp_path, {"webhook": url}) as server:
        for name in ("retried", "redirected", "accepted"):
            write_alert(server, name)
        wait_until(lambda: len(requests) == 5)
    assert [body["name"] for _, body in requests] == ["retried"] * 3 + ["redirected", "accepted"]
    assert {path for path, _ in requests} == {"/hook?token=hook-secret"}


def test_pending_alert_is_delivered_once_after_restart(tmp_path):
    with Server(tmp_path, {"webhook": f"http://127.0.0.1:{find_free_port()}/"}) as server:
        write_alert(server, "pending")
        wait_until(lambda: server.call_api("GET", "alerts")["webhook_error"])
    with run_webhook() as (url, requests), Server(tmp_path, {"webhook": url}) as server:
        wait_until(lambda: requests)
        server.restart()
    assert [body["name"] for _, body in requests] == ["pending"]


def test_cooldown_survives_restart(tmp_path):
    config = {
        "cameras": {"door": {"source": f"rtsp://127.0.0.1:{find_free_port()}/"}},
        "alerts": {
            "quiet": {"when": "camera_away", "camera": "door", "seconds": 0},
            "repeating": {"when": "camera_away", "camera": "door", "seconds": 0.5, "cooldown": 0},
        },
    }
    with Server(tmp_path, config) as server:
        wait_until(lambda: len(server.read_events("alert")) == 2)
        server.restart()
        wait_until(lambda: len(server.read_events("alert")) > 2)
        assert [event["name"] for event in server.read_events("alert")] == ["quiet", "repeating", "repeating"]


@pytest.mark.parametrize("more_than", [0, 50])
def test_watch_command_sends_alerts_without_page(more_than, tmp_path):
    with run_webhook() as (url, requests):
        config = {
            "webhook": url,
            "cameras": {"door": {"source": str(CLIP), "model": str(MODEL), "zones": {"queue": ZONE}}},
            "alerts": {
                "busy": {"when": "occupancy", "camera": "door", "zone": "queue", "more_than": more_than, "seconds": 1}
            },
        }
        main(["--config", str(Server(tmp_path, config).config_path)])
    expected_count = int(more_than == 0)
    assert len(requests) == (tmp_path / "events.jsonl").read_text().count('"event": "alert"') == expected_count
