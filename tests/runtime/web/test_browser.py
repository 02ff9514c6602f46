"""The page in Chromium, against a loopback RTSP camera, a webhook and mosquitto."""

import re
import shutil
import sys

import pytest
from loopback import PASSWORD
from web_support import (
    CLIP,
    LINE,
    MARKUP_NAME,
    MODEL,
    ZONE,
    LiveCamera,
    Server,
    read_retained_messages,
    run_broker,
    run_webhook,
    wait_until,
)

from adaptdet_runtime.web import adaptation

sync_api = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
expect = sync_api.expect
expect.set_options(timeout=60_000)

VIEW_NAMES = ("Set up", "Draw", "Watch", "History", "Check", "Alerts")
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
ADAPT_STUB = """
import pathlib, shutil, sys, time
model, gate, recording, _, run_directory = map(pathlib.Path, sys.argv[1:])
assert recording.stat().st_size
print("adaptdet: Training the student: 200 of 400", flush=True)
while not gate.exists():
    time.sleep(0.05)
run_directory.mkdir()
shutil.copy(model, run_directory)
"""


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """Fails the test on a script error, a violation of the content security policy or an external request."""
    problems = []

    def open_url(url, **context_options):
        page = browser.new_context(**context_options).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        return page

    yield open_url
    for context in browser.contexts:
        context.close()
    assert not problems


@pytest.fixture
def recording_server(tmp_path):
    camera = {"source": str(CLIP), "model": str(MODEL), "zones": {MARKUP_NAME: ZONE}}
    with Server(tmp_path, {"cameras": {MARKUP_NAME: camera}}) as server:
        server.wait_for_state("finished")
        yield server


def open_view(page, name):
    page.locator("nav").get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_contain_text(name)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def to_page_position(page, x, y):
    """From pixels of the 240 x 180 frame."""
    box = page.locator(".stage").bounding_box()
    return box["x"] + box["width"] * x / 240, box["y"] + box["height"] * y / 180


def drag_finger(page, start, end):
    session = page.context.new_cdp_session(page)
    midpoint = [(first + second) / 2 for first, second in zip(start, end, strict=True)]
    for kind, point in [("touchStart", start), ("touchMove", midpoint), ("touchMove", end)]:
        x, y = to_page_position(page, *point)
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def count_crossings(server):
    line = server.get_camera()["lines"][0]
    return line["in"] + line["out"]


def test_empty_directory_to_checked_counts_across_restart(open_page, tmp_path, monkeypatch):
    gate = tmp_path / "finish-adapting"
    monkeypatch.setattr(adaptation, "find_adapt_command", lambda: [sys.executable, "-c", ADAPT_STUB, MODEL, gate])
    with (
        run_broker() as port,
        run_webhook() as (webhook_url, webhook_requests),
        LiveCamera() as camera,
        Server(tmp_path, {"mqtt": f"mqtt://127.0.0.1:{port}"}) as server,
    ):
        page = open_page(server.url)

        # Set up: a wrong password gives the reason, and the right one the picture.
        page.get_by_label("Name").fill("Front")
        page.get_by_label("Address or video file").fill(camera.address.replace(PASSWORD, "wrong"))
        click_button(page, "Add camera")
        expect(page.locator(".stage p")).to_contain_text(re.compile("401|password", re.IGNORECASE))
        page.get_by_text("Change or remove").click()
        page.get_by_label("New address").fill(camera.address)
        click_button(page, "Change address")
        expect(page.locator(".stage img")).to_be_visible()
        assert PASSWORD not in page.content()

        # Draw: drag a line with the mouse, and add the default zone.
        page.get_by_role("link", name="Draw a line to count").click()
        expect(page.locator(".stage img")).to_be_visible()
        page.mouse.move(*to_page_position(page, 120, 2))
        page.mouse.down()
        page.mouse.move(*to_page_position(page, 120, 180), steps=3)
        page.mouse.up()
        page.get_by_label("It is an entrance").check()
        click_button(page, "Save")
        click_button(page, "Add a zone")
        click_button(page, "Save")
        expect(page.get_by_role("button", name="Edit Zone 1")).to_be_visible()
        assert server.read_config()["cameras"]["Front"]["lines"]["Line 1"] == pytest.approx([120, 2, 120, 180], abs=1)

        open_view(page, "Check")
        click_button(page, "Start")
        expect(page.get_by_text("Collecting clips of Line 1")).to_be_visible()

        open_view(page, "Alerts")
        page.get_by_label("Send each alert").fill(webhook_url)
        click_button(page, "Save")
        expect(page.get_by_text("Sending to http://127.0.0.1")).to_be_visible()
        page.get_by_label("Name").fill("Someone")
        page.get_by_label("More people than").fill("0")
        page.get_by_label("For (seconds)").fill("0")
        click_button(page, "Add alert")
        expect(page.get_by_text("has been above 0")).to_be_visible()
        expect(page.get_by_text("Home Assistant finds the sensors")).to_be_visible()
        assert wait_until(lambda: webhook_requests)[0][1]["name"] == "Someone"
        assert "hook-secret" not in page.content()

        # Adapt: the new model takes over on the same connection.
        open_view(page, "Set up")
        connection_count = camera.connection_count
        page.get_by_label("How long to record").evaluate("(select) => select.add(new Option('', 2, true, true))")
        click_button(page, "Record and adapt")
        expect(page.get_by_text("Training the student, 50%")).to_be_visible()
        gate.touch()
        expect(page.get_by_text("The new model is counting now")).to_be_visible()
        model_path = tmp_path / server.read_config()["cameras"]["Front"]["model"]
        assert model_path.read_bytes() == MODEL.read_bytes()
        assert model_path.name in server.service.get_statuses()["Front"].model
        assert camera.connection_count == connection_count

        open_view(page, "Watch")
        expect(page.locator(".anchor").first).to_be_attached()
        expect(page.get_by_text("Inside now")).to_be_visible()
        with page.expect_request(re.compile("blur=1")):
            page.get_by_label("Blur people").check()
        crossing_count = wait_until(lambda: count_crossings(server))

        server.__exit__()
        expect(page.locator("#offline")).to_be_visible()
        server.__enter__()
        expect(page.locator("#offline")).to_be_hidden()
        assert count_crossings(server) >= crossing_count
        expect(page.locator(".stage text", has_text=re.compile(r"Line 1: .*[1-9]"))).to_be_attached()
        wait_until(lambda: any('"Line 1 in"' in payload for payload in read_retained_messages(port).values()))

        # Check: the collection has outlasted the restart.
        open_view(page, "Check")
        click_button(page, "Use the clips so far")
        page.wait_for_function("() => document.querySelector('video')?.currentTime > 0")
        clip_count = len(server.call_api("GET", "check", camera="Front")["open"]["clips"])
        for number in range(1, clip_count + 1):
            expect(page.get_by_text(f"Clip {number} of {clip_count}")).to_be_visible()
            click_button(page, "One more in")
            page.get_by_label("Crossed against it").press("Enter")
        expect(page.get_by_text(f"You watched all of it, and saw {clip_count}.")).to_be_visible()
        assert not list(tmp_path.rglob("*.mp4"))
        assert len(webhook_requests) == 1


def test_touch_draws_and_drags_line_with_live_recount(open_page, recording_server):
    page = open_page(recording_server.url, **PHONE)
    open_view(page, "Draw")
    expect(page.locator(".path").first).to_be_attached()
    drag_finger(page, (10, 10), (60, 10))
    expect(page.locator("#preview dd")).to_have_text(["0", "0"])
    drag_finger(page, (60, 10), (120, 180))
    drag_finger(page, (10, 10), (120, 0))
    expected = recording_server.call_api("POST", "preview", {"kind": "line", "points": LINE}, camera=MARKUP_NAME)
    assert expected["in"] + expected["out"] > 0
    expect(page.locator("#preview dd")).to_have_text([str(expected["in"]), str(expected["out"])])
    page.get_by_role("button", name="Save").tap()
    wait_until(lambda: recording_server.get_camera()["lines"])
    assert recording_server.get_camera()["lines"][0]["points"][0] == pytest.approx(LINE[:2], abs=2)
    wait_until(lambda: count_crossings(recording_server) == expected["in"] + expected["out"])


def test_keyboard_edits_suggestion_and_history_shows_it(open_page, recording_server):
    page = open_page(recording_server.url)
    open_view(page, "Draw")
    (start, end) = recording_server.call_api("GET", "paths", camera=MARKUP_NAME)["suggestions"][0]["points"]
    page.get_by_role("button", name="Use suggestion 1").and_(page.locator(":enabled")).press("Enter")
    for key in ("ArrowRight", "ArrowRight", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    page.get_by_label("Name").press("Enter")
    lines = wait_until(lambda: recording_server.get_camera()["lines"])
    assert lines[0]["points"] == [[start[0] + 4, start[1]], [end[0] - 2, end[1]]]
    wait_until(lambda: count_crossings(recording_server))
    recording_server.wait_for_state("finished")

    open_view(page, "History")
    line = recording_server.get_camera()["lines"][0]
    expect(page.locator(".card", has_text="Line 1").locator("dd")).to_have_text([str(line["in"]), str(line["out"])])
    expect(page.locator(".chart rect[class^=series]").first).to_be_visible()
    expect(page.locator(".stage image")).to_be_attached()
    for label, expected in (("Download CSV", "Line 1"), ("Weekly report", f"This week: {line['in']} in.")):
        with page.expect_download() as download:
            page.get_by_role("link", name=label).click()
        assert expected in download.value.path().read_text()


def test_every_view_fits_phone_in_dark_mode_and_shows_names_as_text(open_page, recording_server):
    page = open_page(recording_server.url, color_scheme="dark", **PHONE)
    for name in VIEW_NAMES:
        open_view(page, name)
        expect(page.locator(".card").first).to_be_visible()
        if name != "Check":
            expect(page.locator("main")).to_contain_text(MARKUP_NAME)
        assert page.locator("img[src=x]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 21)"
