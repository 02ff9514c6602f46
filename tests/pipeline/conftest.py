import pytest

from adaptdet.pipeline import adaptation


@pytest.fixture
def captured_reports(monkeypatch):
    """The `RunReport` of each run in this process. They are not rendered, which halves the time of a small run."""
    reports = []
    monkeypatch.setattr(adaptation, "write_report", lambda _, report: reports.append(report))
    return reports
