from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from adaptdet import load
from adaptdet.boxes import Detections
from adaptdet.demo import small_scene
from adaptdet.detectors.ensemble import Ensemble
from adaptdet.evaluation import Evaluation
from adaptdet.io.video import open_video
from adaptdet.methods.base import Adaptation
from adaptdet.pipeline.settings import Claim
from adaptdet.pseudolabels import StillFigures
from adaptdet.report.assessment import assess_run
from adaptdet.report.page import RunReport, write_report
from adaptdet.report.sections import build_method_plots
from adaptdet.scene.background import Background
from adaptdet.scene.perspective import Perspective
from adaptdet.scene.priors import ScenePriors

MARKUP_TEXT = '</script><b id="x">$\\oops$ & ../大厅'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def make_evaluation(recall_percent):
    """Return an evaluation with a miss rate of 100 - `recall_percent`."""
    return Evaluation.from_outcomes(np.ones(recall_percent), np.ones(recall_percent), 100, 10, "everyone")


@pytest.fixture(scope="module")
def report():
    video, people, _ = small_scene(seconds=1)
    boxes = torch.tensor([[0.0, 110, 25, 175]]).expand(10, 4)
    false_positives = Detections.of(boxes, torch.full((10,), 0.5), torch.arange(10))
    priors = ScenePriors(240, 180, Perspective.fit(people.boxes), Background.learn(video))
    images = torch.zeros(3, 16, 8, 3, dtype=torch.uint8)
    adaptation = Adaptation(
        load("cascade").with_priors(priors),
        people,
        notes=[MARKUP_TEXT],
        facts={"mined_boxes": 30, MARKUP_TEXT: MARKUP_TEXT, "curve": list(range(999)), "kept": "network"},
        sheets={MARKUP_TEXT: images, "none": images[:0]},
        matrices={MARKUP_TEXT: torch.eye(4), "miss rate": torch.zeros(5)},
        still_figures=StillFigures(boxes[:2], torch.tensor([2, 6]), torch.tensor([True, False])),
    )
    video = replace(video, name=MARKUP_TEXT + "\udcff")
    generic = Detections.cat([people[people.tracks != 0], false_positives])
    evaluations = {"generic": make_evaluation(40), "adapted": make_evaluation(75), MARKUP_TEXT: make_evaluation(0)}
    gain = Claim("Miss rate", 14).compute_gain({name: evaluation.figures() for name, evaluation in evaluations.items()})
    return RunReport(
        title=MARKUP_TEXT,
        video=video,
        results={"generic": generic, "adapted": people, MARKUP_TEXT: false_positives},
        thresholds={"generic": 0.0, "adapted": 0.2},
        evaluations=evaluations,
        adaptation=adaptation,
        training_video=video,
        series={MARKUP_TEXT: {MARKUP_TEXT: [(0, 60), (1, 25)]}},
        overlaps={MARKUP_TEXT: torch.tensor([0.0, 0.5, 1.0]), "none": torch.empty(0)},
        stage_seconds={MARKUP_TEXT: 1.5, "scan": 2.0},
        config_yaml=f"title: {MARKUP_TEXT}",
        stated_gains=[{"what": "The decrease", "paper": 14, "here": gain}],
    )


@pytest.fixture(scope="module")
def report_path(report, tmp_path_factory):
    return write_report(tmp_path_factory.mktemp("run"), report)


@pytest.fixture(scope="module")
def page(report_path):
    return ParsedPage(report_path)


def make_minimal_report(video, adapted):
    empty = Detections.empty()
    adaptation = Adaptation(load("cascade"), empty, adapted)
    return RunReport("minimal", video, {"generic": empty, "adapted": empty}, {}, {}, adaptation, video)


def test_page_embeds_every_resource(page):
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(links) > 10
    assert all(link.startswith("data:") for link in links)


def test_page_escapes_user_text(page):
    assert [tag for tag, _ in page.tags if tag in ("b", "script")] == ["script"] * 3
    assert f"title: {MARKUP_TEXT}" in page.text


def test_page_opens_with_verdict_and_counts_changes(page):
    assert page.text.index("fell from 60.0% to 25.0%") < page.text.index("Before and after")
    assert "of the 10 boxes that only the saved model reports" in page.text
    assert "of the 10 boxes that the starting detector reported and mining did not keep" in page.text


def test_page_shows_stated_gain_beside_measured_gain(page):
    assert "The decrease1435.0" in page.text.replace("\n", "")


def test_page_shows_classification_of_still_figures(page):
    assert "frame 3, kept as a person" in page.text
    assert "frame 7, dropped" in page.text


def test_every_plot_is_written_as_png_file(report_path):
    paths = [path for path in report_path.parent.rglob("*") if path.is_file() and path != report_path]
    assert len(paths) == 9
    assert {path.parent.name for path in paths} == {"plots"}
    for path in paths:
        with Image.open(path) as image:
            assert image.format == "PNG"
            assert np.asarray(image).std() > 10


def test_method_plots_include_ensemble_member_priors(report):
    facts = {"layers": {"area_under_roc": [0.9, 0.5], "kept": [0]}, "loops": [{"mined": 9, "objective": [0, -1]}]}
    adaptation = Adaptation(Ensemble(load("cascade"), report.adaptation.detector), Detections.empty(), facts=facts)
    titles = [plot.title for plot in build_method_plots(adaptation)]
    assert titles == ["Perspective", "Background", "Objective", "Layers kept"]


def test_unadapted_run_has_page(report, tmp_path):
    text = ParsedPage(write_report(tmp_path, make_minimal_report(report.video, adapted=False))).text
    assert "Nothing was adapted" in text
    assert "Accuracy" not in text


@pytest.mark.parametrize(
    ("directory", "expected_argument", "has_hint"),
    [("runs/a b", "'runs/a b'", False), ("{cwd}/runs/a", "runs/a", False), ("{cwd}-other/a", "a", True)],
)
def test_suggested_command_has_no_absolute_path(report, directory, expected_argument, has_hint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    minimal_report = make_minimal_report(report.video.spread(1), adapted=True)
    path = write_report(tmp_path, replace(minimal_report, directory=Path(directory.format(cwd=tmp_path))))
    text = ParsedPage(path).text
    assert f"--model {expected_argument} --out" in text
    assert tmp_path.name not in text
    assert ('directory that contains "a".' in text) == has_hint


@pytest.mark.parametrize(
    ("recalls", "adapted", "expected_tone", "expected_text"),
    [
        ((40, 60), True, "better", "helped"),
        ((60, 40), True, "worse", "did harm"),
        ((50, 50), True, "neutral", "No clear change"),
        ((), True, "neutral", "not measured"),
        ((40, 60), False, "neutral", "Nothing was adapted"),
    ],
)
def test_assessment_matches_measurements(report, recalls, adapted, expected_tone, expected_text):
    evaluations = dict(zip(("generic", "adapted"), map(make_evaluation, recalls), strict=False))
    assessment = assess_run(replace(report.adaptation, adapted=adapted), evaluations, unseen=False)
    assert assessment.tone == expected_tone
    assert expected_text in assessment.headline


def test_training_overlap_matches_frames_by_clip_content(report):
    def get_overlap(video, training_video):
        return replace(report, video=video, training_video=training_video).get_training_overlap().tolist()

    first_clip, second_clip = torch.stack([frame.image for frame in report.video]).split(5)
    both_clips = open_video([first_clip, second_clip], fps=10)
    assert get_overlap(open_video(second_clip, fps=10), both_clips.select(range(7))) == [0, 1]
    assert get_overlap(open_video(second_clip, fps=10), open_video(first_clip, fps=10)) == []
    assert get_overlap(both_clips.select([8]), both_clips.select([2])) == []
