import time
from functools import cache

import pytest
from stub_scene import StubGate

from adaptdet_runtime.detection import model
from adaptdet_runtime.service import frame_detector

create_cached_session = cache(model.Session)


@pytest.fixture
def stub_detector(monkeypatch):
    """Find the rectangles of `stub_scene` with no network."""
    monkeypatch.setattr(frame_detector, "GatedModel", StubGate)
    monkeypatch.setattr(model, "Session", create_cached_session)


@pytest.fixture
def set_timezone():
    """Return a function that sets the local time zone, which starts as UTC."""
    with pytest.MonkeyPatch.context() as patch:

        def set_variable(name):
            patch.setenv("TZ", name)
            time.tzset()

        set_variable("UTC")
        yield set_variable
    time.tzset()
