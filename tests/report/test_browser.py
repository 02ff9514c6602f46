"""Every kind of report in Chromium, opened from file://."""

import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
from support import PRIORS_ONLY, encode_video, read_images, run_command

from adaptdet.demo import small_scene
from adaptdet.io.labels import Labels, write_labels

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
DISTILL_SETTINGS = ["method.steps=2", "method.rounds=1", "method.teacher_seconds=0.5"]
STRUCTURAL_SETTINGS = ["method=structural", "method.outer_loops=1", "--frames", "1:12"]
VIEWER_STATE_SCRIPT = """[...document.querySelectorAll(".panel")].map((panel) => [
    panel.querySelector("select").value, panel.querySelector("output").value, panel.querySelector("g").innerHTML
]).concat([[document.getElementById("frame").value, document.getElementById("frame-number").value]])"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """An offline page. The test fails if it raises an error or requests a URL."""
    context = browser.new_context(viewport={"width": 1200, "height": 900}, offline=True)
    errors = []
    urls = []
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    context.close()
    assert not errors
    assert not [url for url in urls if url.startswith("http")]


def open_report(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())


def check_layout(page, expected_verdict):
    """Check the verdict, the layout at the width of a phone, and the dark theme."""
    page.set_viewport_size({"width": 360, "height": 800})
    assert expected_verdict in page.inner_text("#verdict")
    assert page.inner_text("#command").startswith("adaptdet ")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    card_widths = page.eval_on_selector_all(".card", "cards => cards.map((card) => card.offsetWidth)")
    assert min(card_widths, default=200) > 120
    slider_bounds = page.locator("#frame").bounding_box()
    assert slider_bounds["x"] + slider_bounds["width"] <= page.locator("#frame-number").bounding_box()["x"]
    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background


def test_default_report_has_verdict_and_responsive_layout(page, square):
    open_report(page, square.run)
    check_layout(page, "agreement, not accuracy")


@pytest.mark.parametrize(
    ("person_count", "arguments", "expected_verdict"),
    [
        pytest.param(3, ["--labels", "gt.txt", *DISTILL_SETTINGS], "average precision", id="labelled"),
        pytest.param(0, DISTILL_SETTINGS, "Nothing was adapted", id="unadapted"),
        pytest.param(3, STRUCTURAL_SETTINGS, "not measured", id="structural"),
        pytest.param(3, ["--labels", "gt.txt", *PRIORS_ONLY], "miss rate", id="boosted"),
    ],
)
def test_report_has_verdict_and_responsive_layout(
    person_count, arguments, expected_verdict, page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    video, people, visibility = small_scene(seconds=2, people=person_count, fixture_count=0)
    write_labels(tmp_path / "gt.txt", Labels(people.boxes, people.frames, people.tracks, visibility < 0.65))
    run_command("adapt", encode_video(tmp_path / "a.mp4", read_images(video)), "--out", "run", *arguments)
    open_report(page, tmp_path / "run")
    check_layout(page, expected_verdict)


def test_default_run_files_contain_no_absolute_path(square, tmp_path_factory):
    base_directory = bytes(tmp_path_factory.getbasetemp())
    for name in ("report.html", "metrics.json", "model.safetensors", "model.onnx", "memory.safetensors"):
        assert base_directory not in (square.run / name).read_bytes(), name


def test_content_security_policy_blocks_requests(page, square):
    open_report(page, square.run)
    assert page.evaluate("fetch('data:,text').then(() => 'loaded', () => 'blocked')") == "blocked"


def test_viewer_keeps_thresholds_and_is_consistent_after_back_navigation(page, square):
    open_report(page, square.run)
    initial_state = page.evaluate(VIEWER_STATE_SCRIPT)
    panel = page.locator(".panel").nth(1)
    page.fill("#frame", "3")
    panel.locator("input").fill("0.25")
    changed_state = page.evaluate(VIEWER_STATE_SCRIPT)
    assert changed_state != initial_state
    assert changed_state[1][1].startswith("0.25")
    panel.locator("select").select_option(index=0)
    panel.locator("select").select_option(index=1)
    assert page.evaluate(VIEWER_STATE_SCRIPT) == changed_state
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(100)
    assert page.evaluate(VIEWER_STATE_SCRIPT) in (initial_state, changed_state)
    assert "only 24 frames" in page.inner_text("#viewer")


def test_click_enlarges_image(page, square):
    open_report(page, square.run)
    card = page.locator("#samples .card").first
    card.locator(".zoomable").click()
    assert page.locator("#enlarged svg").bounding_box()["height"] > 3 * card.bounding_box()["width"]
    page.keyboard.press("Escape")
    page.locator(".panel svg").first.click()
    assert page.locator(".panel svg").first.get_attribute("viewBox").split()[2:] == ["80", "60"]


def test_review_yields_estimate_and_corrections_for_update(page, square, tmp_path):
    open_report(page, square.run)
    review = page.evaluate("readEmbeddedJson('review-data')")
    page.locator("#review .card").first.focus()
    for question in review["questions"]:
        page.keyboard.press("n" if question["stratum"] == "unreported" else "y")
    for key in ("ArrowLeft", "Shift+ArrowDown", "Enter", "Enter"):
        page.keyboard.press(key)
    page.locator("#whole-frame").click()
    page.reload()
    assert "precision about" in page.inner_text("#estimate")
    assert "recall about" in page.inner_text("#estimate")
    with page.expect_download() as download:
        page.click("#save")
    path = tmp_path / download.value.suggested_filename
    download.value.save_as(path)
    document = json.loads(path.read_text())
    assert len(document["corrections"]) == 42
    assert document["estimate"]["precision"]["low"] > 85
    run_command("update", square.run, "--corrections", path, "--out", tmp_path / "new", "method.steps=2")
    open_report(page, tmp_path / "new")
    assert "the earlier model" in page.inner_text("#results")


def test_credible_intervals_cover_true_values(page):
    page.add_script_tag(content=(files("adaptdet.report") / "templates/estimate.js").read_text(encoding="utf-8"))
    generator = np.random.default_rng(0)
    population = {"sure": 800, "unsure": 150, "unreported": 200}
    question_counts = [20, 10, 10]
    is_covered = []
    for _ in range(60):
        person_fractions = generator.uniform([0.9, 0.4, 0.1], [1, 0.9, 0.6])
        person_counts = person_fractions * list(population.values())
        yes_counts = generator.binomial(question_counts, person_fractions).tolist()
        answer_counts = {
            stratum: {"yes": yes_count, "no": question_count - yes_count}
            for stratum, yes_count, question_count in zip(population, yes_counts, question_counts, strict=True)
        }
        frame_counts = {"reported": 40, "missed": int(generator.poisson(1))}
        estimate = page.evaluate("(values) => estimateAccuracy(...values)", [population, answer_counts, frame_counts])
        true_positives = person_counts[:2].sum()
        expected = {"precision": true_positives / 950, "recall": true_positives / (person_counts.sum() + 950 / 40)}
        is_covered += [
            estimate[name]["low"] <= 100 * value <= estimate[name]["high"] for name, value in expected.items()
        ]
    assert np.mean(is_covered) >= 0.85
