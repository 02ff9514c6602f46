import base64
import csv
import io
import os
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from web_support import CLIP, LINE, MARKUP_NAME, MODEL, ZONE, Server, find_free_port, wait_until

from adaptdet_runtime.web import adaptation
from adaptdet_runtime.web.api import cameras
from adaptdet_runtime.web.images import decode_jpeg
from adaptdet_runtime.web.server import API_ROUTES

CAMERA = {"source": str(CLIP), "model": str(MODEL), "lines": {"door": LINE}, "zones": {"queue": ZONE}}


@pytest.fixture(scope="module")
def counted_server(tmp_path_factory):
    """Its recording is counted to the end. Tests do not change it."""
    camera = CAMERA | {"lines": {MARKUP_NAME: LINE}}
    config = {"cameras": {MARKUP_NAME: camera}, "inside": {MARKUP_NAME: [MARKUP_NAME]}}
    with Server(tmp_path_factory.mktemp("counted"), config) as server:
        server.wait_for_state("finished")
        yield server


def count_crossings(server):
    directions = [event["direction"] for event in server.read_events("cross")]
    assert directions
    return {direction: directions.count(direction) for direction in ("in", "out")}


def test_history_equals_events(counted_server):
    expected = count_crossings(counted_server)
    for days, bucket_count in ((1, 24), (7, 7), (365, 365)):
        history = counted_server.call_api("GET", "history", camera=MARKUP_NAME, days=days)
        assert history["end"] == "2027-01-04"
        assert len(history["starts"]) == len(history["lines"][0]["in"]) == bucket_count
        assert history["lines"][0]["total"] == expected
        assert history["zones"][0]["total"]["visits"] == len(counted_server.read_events("enter"))
        assert sum(history["observed_seconds"]) == pytest.approx(9, abs=1)


def test_inside_is_in_minus_out_by_hour_and_its_maximum_by_day(counted_server):
    expected = count_crossings(counted_server)
    hourly, daily = (
        counted_server.call_api("GET", "history", camera=MARKUP_NAME, days=days)["groups"][0]["inside"]
        for days in (1, 7)
    )
    assert hourly[9] == expected["in"] - expected["out"]
    assert daily == [None] * 6 + [max(hourly[8:10])]


def test_preview_equals_events_and_reverses_with_line(counted_server):
    expected = count_crossings(counted_server)
    forward, backward = (
        counted_server.call_api("POST", "preview", {"kind": "line", "points": points}, camera=MARKUP_NAME)
        for points in (LINE, LINE[2:] + LINE[:2])
    )
    assert (forward["in"], forward["out"]) == (backward["out"], backward["in"]) == (expected["in"], expected["out"])


def test_names_stay_text_in_downloads(counted_server):
    body = counted_server.send_request("GET", "/api/history.csv", camera=MARKUP_NAME).body
    cells = {cell for row in csv.reader(io.StringIO(body.decode())) for cell in row}
    assert f"'{MARKUP_NAME}" in cells
    assert MARKUP_NAME not in cells
    report = counted_server.send_request("GET", "/api/report.html", end="2027-01-04").body.decode()
    assert "&lt;img src=x" in report
    assert "<img" not in report
    assert f"This week: {count_crossings(counted_server)['in']} in." in report


def test_metrics_parse_and_equal_events(counted_server):
    text = counted_server.send_request("GET", "/metrics").body.decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    samples = families["adaptdet_line_crossings"].samples
    assert {sample.labels["direction"]: sample.value for sample in samples} == count_crossings(counted_server)
    assert {sample.labels[key] for sample in samples for key in ("camera", "line")} == {MARKUP_NAME}


def test_frame_is_encoded_only_when_requested_and_new(counted_server, monkeypatch):
    frame = counted_server.call_api("GET", "frame", camera=MARKUP_NAME)
    monkeypatch.setattr(cameras, "encode_jpeg", None)
    assert counted_server.call_api("GET", "frame", camera=MARKUP_NAME, previous=frame["id"]) == {"id": frame["id"]}


def test_blur_changes_every_tracked_box(counted_server):
    frames = [counted_server.call_api("GET", "frame", camera=MARKUP_NAME, blur=blur) for blur in (0, 1)]
    sharp, blurred = (decode_jpeg(base64.b64decode(frame["image"].partition(",")[2])).astype(int) for frame in frames)
    assert frames[0]["tracks"]
    for track in frames[0]["tracks"]:
        x1, y1, x2, y2 = (max(value, 0) for value in track["box"])
        assert abs(sharp - blurred)[y1:y2, x1:x2].mean() > 8


@pytest.mark.parametrize(
    ("method", "path", "body", "query"),
    [
        ("GET", "history", None, {"days": 367}),
        ("GET", "history", None, {"days": "-1"}),
        ("GET", "history", None, {"end": "9999-12-31"}),
        ("GET", "history.csv", None, {"interval": "week"}),
        ("GET", "frame", None, {"width": 0}),
        ("GET", "check/clip", None, {"id": "../../cameras.yaml"}),
        ("POST", "preview", {"kind": "line", "points": [[5, 5], [5, 5]]}, {}),
        ("POST", "shape", {"kind": "line", "name": "far", "points": [900, 900, 999, 999]}, {}),
        ("POST", "shape", {"kind": "line", "name": "queue", "points": LINE}, {}),
        ("POST", "shape", {"kind": "line", "name": "two\nlines", "points": LINE}, {}),
        ("POST", "alerts", {"name": "a", "rule": {"when": "camera_away", "camera": "missing"}}, {}),
        ("POST", "check", {"line": "missing"}, {}),
        ("PUT", "webhook", {"url": "file:///hook"}, {}),
        ("PUT", "webhook", {"url": 3}, {}),
    ],
)
def test_invalid_request_gives_400_and_changes_nothing(method, path, body, query, counted_server):
    config_text = counted_server.config_path.read_text()
    assert counted_server.send_request(method, f"/api/{path}", body, camera=MARKUP_NAME, **query).status == 400
    assert counted_server.config_path.read_text() == config_text


def test_no_response_or_log_holds_secret(tmp_path, caplog):
    authority = f"user:top-secret@127.0.0.1:{find_free_port()}"
    with Server(tmp_path, {"mqtt": f"mqtt://{authority}"}) as server:
        server.call_api("POST", "cameras", {"name": "door", "source": f"rtsp://{authority}/top-secret?key=top-secret"})
        server.call_api("PUT", "webhook", {"url": f"http://{authority}/top-secret"})
        wait_until(lambda: server.get_camera()["error"])
        paths = ["/metrics", *(f"/api/{path}" for method, path, _ in API_ROUTES if method == "GET")]
        responses = [server.send_request("GET", path, camera="door") for path in paths]
        responses.append(server.send_request("POST", "/api/webhook/test"))
        responses.append(server.send_request("POST", "/api/cameras", {"name": "back", "source": f"rstp://{authority}"}))
    assert max(response.status for response in responses) == 400
    assert not any(b"top-secret" in response.body for response in responses)
    assert "top-secret" not in caplog.text
    assert os.name != "posix" or server.config_path.stat().st_mode & 0o777 == 0o600


def test_check_of_recording_hides_counts_survives_restart_and_deletes_clips(tmp_path):
    with Server(tmp_path, {"cameras": {"shop": CAMERA}}) as server:
        server.wait_for_state("finished")
        assert not list(tmp_path.rglob("*.mp4"))
        server.call_api("POST", "check", {"line": "door"}, camera="shop")
        clips = wait_until(lambda: server.call_api("GET", "check", camera="shop")["open"].get("clips"))
        assert all(clip.keys() == {"id", "shift"} for clip in clips)
        assert len(list(tmp_path.rglob("*.mp4"))) == len(clips) > 1
        assert server.send_request("POST", "/api/check/finish", camera="shop").status == 400
        assert (
            server.send_request("PUT", "/api/check/answer", {"index": 1, "in": 0, "out": 0}, camera="shop").status
            == 400
        )
        server.call_api("PUT", "check/answer", {"index": 0, "in": 7, "out": 3}, camera="shop")

        server.restart()

        assert wait_until(lambda: server.call_api("GET", "frame", camera="shop").get("image"))
        assert server.call_api("GET", "check", camera="shop")["open"]["answers"] == [[7, 3]]
        for index in range(1, len(clips)):
            server.call_api("PUT", "check/answer", {"index": index, "in": 0, "out": 0}, camera="shop")
        (result,) = server.call_api("POST", "check/finish", camera="shop")["results"]
        counted = sum(count_crossings(server).values())
        assert result["estimates"]["total"] == {"counted": counted, "true_count": 10, "true_low": 10, "true_high": 10}
        assert not list(tmp_path.rglob("*.mp4"))


def test_drawn_line_is_scaled_to_configured_frame_size(tmp_path):
    with Server(tmp_path, {"cameras": {"shop": CAMERA | {"frame_size": "480x360"}}}) as server:
        server.wait_for_state("finished")
        server.call_api("POST", "shape", {"kind": "line", "name": "new", "points": LINE}, camera="shop")
        assert server.read_config()["cameras"]["shop"]["lines"] == {"door": LINE, "new": [240, 0, 240, 360]}
        points = [line["points"] for line in server.get_camera()["lines"]]
        assert points == [[[60, 0], [60, 90]], [[120, 0], [120, 180]]]


def test_moving_line_cancels_collection(tmp_path):
    with Server(tmp_path, {"cameras": {"shop": CAMERA | {"loop": True}}}) as server:
        server.wait_for_state("running")
        assert server.call_api("POST", "check", {"line": "door"}, camera="shop")["open"]["stage"] == "collecting"
        server.call_api(
            "PUT", "shape", {"kind": "line", "name": "door", "points": [9, 0, 9, 99]}, camera="shop", name="door"
        )
        assert server.call_api("GET", "check", camera="shop")["open"] is None


@pytest.mark.parametrize(
    ("script", "is_cancelled", "expected"),
    [
        ("raise SystemExit('adaptdet: The video shows nobody.')", False, "unchanged. The video shows nobody."),
        ("import time; time.sleep(600)", True, "cancelled"),
    ],
)
def test_unfinished_adaptation_keeps_model(script, is_cancelled, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation, "find_adapt_command", lambda: [sys.executable, "-c", script])
    with Server(tmp_path, {"cameras": {"shop": CAMERA}}) as server:
        server.call_api("POST", "adaptation", camera="shop")
        if is_cancelled:
            assert server.send_request("POST", "/api/adaptation", camera="shop").status == 400
            server.call_api("DELETE", "adaptation", camera="shop")
        wait_until(lambda: not server.get_camera()["adaptation"]["is_running"])
        assert expected in server.get_camera()["adaptation"]["message"]
        assert server.read_config()["cameras"]["shop"]["model"] == str(MODEL)
        assert not (tmp_path / adaptation.WORK_DIRECTORY).exists()
