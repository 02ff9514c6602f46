import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.web.config_document import ConfigDocument

CONFIG = """\
# Our shop
mqtt: mqtt://user:${BROKER_PASSWORD}@localhost  # In the cellar
cameras:
  door:
    source: rtsp://user:${DOOR_PASSWORD}@127.0.0.1/stream
    every_frame: yes
    lines: &shared
      gate: [120, 0, 120, 480]  # By the mat
    zones:
      queue: [[0, 0], [200, 0], [200, 300]]
  back:
    source: 'camera:0'
    lines: *shared
inside:
  shop: {lines: [door/gate, back/gate], reset: "04:00"}
alerts:
  long queue: {when: occupancy, camera: door, zone: queue, more_than: 4}
"""


def test_unedited_document_is_unchanged():
    assert ConfigDocument(CONFIG).to_text() == CONFIG


def test_edit_keeps_comments_references_and_aliased_section():
    document = ConfigDocument(CONFIG)
    document.set_shape("door", "line", "gate", [1, 2, 3, 4], "gate")
    text = document.to_text()
    for fragment in ("# Our shop", "# In the cellar", "# By the mat", "${BROKER_PASSWORD}", "${DOOR_PASSWORD}"):
        assert fragment in text
    expected = yaml.safe_load(CONFIG)
    expected["cameras"]["door"]["lines"] = {"gate": [1, 2, 3, 4]}
    assert yaml.safe_load(text) == expected


def test_rename_updates_groups_and_alerts():
    document = ConfigDocument(CONFIG)
    document.set_shape("door", "line", "entry", [1, 2, 3, 4], "gate")
    document.set_shape("door", "zone", "till", [[0, 0], [9, 0], [9, 9]], "queue")
    values = yaml.safe_load(document.to_text())
    assert values["inside"]["shop"]["lines"] == ["door/entry", "back/gate"]
    assert values["alerts"]["long queue"]["zone"] == "till"


def test_camera_removal_removes_its_references():
    document = ConfigDocument(CONFIG)
    document.remove_camera("door")
    values = yaml.safe_load(document.to_text())
    assert values["cameras"] == {"back": {"source": "camera:0", "lines": {"gate": [120, 0, 120, 480]}}}
    assert values["inside"]["shop"]["lines"] == ["back/gate"]
    assert not values["alerts"]


def test_camera_list_and_numeric_names_are_editable():
    document = ConfigDocument("cameras:\n  - name: door\n    source: a.mp4\n    lines:\n      007: [1, 2, 3, 4]\n")
    document.set_shape("door", "line", "007", [5, 6, 7, 8], "007")
    document.add_camera("no", {"source": "b.mp4"})
    assert yaml.safe_load(document.to_text())["cameras"] == [
        {"name": "door", "source": "a.mp4", "lines": {"007": [5, 6, 7, 8]}},
        {"name": "no", "source": "b.mp4"},
    ]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_camera", ("door", {"source": "a.mp4"}), "already a camera"),
        ("add_camera", ("new", {"source": "rtsp://127.0.0.1/${DOOR_PASSWORD}"}), "environment references"),
        ("set_shape", ("door", "line", "queue", [1, 2, 3, 4]), "already has"),
        ("remove_shape", ("door", "queue"), "Delete the alert first"),
        ("remove_alert", ("missing",), "no alert"),
    ],
)
def test_invalid_edit_is_refused(method, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(ConfigDocument(CONFIG), method)(*arguments)


@given(st.text("ab:#&*!|>'\"%@`-[]{},? \\~0é門", min_size=1, max_size=8))
def test_names_round_trip_as_text(name):
    document = ConfigDocument("cameras:\n")
    document.add_camera(name, {"source": name})
    assert yaml.load(document.to_text(), yaml.BaseLoader) == {"cameras": {name: {"source": name}}}
