import datetime

import pytest

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.service.config_file import read_config

CONFIG = """\
events: out/events.jsonl
inside:
  shop: {lines: [door, 007/exit], reset: 4:00}
cameras:
  no:
    source: [a.mp4, "${CLIP}"]
    model: net
    anchor: Center
    threshold: "0.5"
    frames: 10:20
    start_time: 2027-01-31 09:00:00+01:00
    lines:
      door: [010, 0, 10, 50, 20, 90]
    zones:
      café: {points: [[0, 0], [9, 0], [9, 9]], min_stay: 5}
  007:
    source: rtsp://user:hunter2@127.0.0.1/stream
    lines: {exit: "0,0,9,9"}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIP", "b.mp4")
    return tmp_path / "cameras.yaml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_values_are_read_as_written(encoding, newline, path):
    path.write_text(CONFIG, encoding, newline=newline)
    settings = read_config(path)
    first, second = settings.cameras
    assert (first.name, second.name, first.model, first.anchor, first.threshold) == ("no", "007", None, "centre", 0.5)
    assert first.source == [str(path.with_name(name)) for name in ("a.mp4", "b.mp4")]
    assert first.frames == range(9, 20)
    assert first.start_time == datetime.datetime(2027, 1, 31, 8, tzinfo=datetime.UTC)
    assert first.lines[0].points.tolist() == [[10, 0], [10, 50], [20, 90]]
    assert (first.zones[0].name, first.zones[0].min_stay) == ("café", 5)
    assert (settings.groups[0].lines, settings.groups[0].reset.hour) == ([("no", "door"), ("007", "exit")], 4)
    assert settings.database == path.parent / "out/events.db"
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("anchor", "ancor", "Did you mean anchor"),
        ("  007:", "  no:", "no twice"),
        ("4:00", "4:30", "whole hour"),
        ("007/exit", "007/gate", "no such line"),
        ("${CLIP}", "${UNSET}", "not set in the environment"),
        ("    source: rtsp", "\tsource: rtsp", "line 17. Indent with spaces"),
        ('"0.5"', "yes", "bool for threshold"),
        ("    lines: {exit", "    frames: 1:9\n    lines: {exit", "for recordings"),
    ],
)
def test_error_names_the_cause_and_no_password(old, new, cause, path):
    path.write_text(CONFIG.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=cause) as error:
        read_config(path)
    assert "hunter2" not in str(error.value)


def test_expanding_aliases_are_refused(path):
    path.write_text("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)))
    with pytest.raises(InputError, match="too large"):
        read_config(path)
