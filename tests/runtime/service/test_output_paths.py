import os
import sys

import pytest
from stub_scene import DOOR, draw_frames, read_events, run_watch, write_video

pytestmark = pytest.mark.usefixtures("stub_detector", "set_timezone")
IMAGES, DIRECTIONS = draw_frames(seconds=14)


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "footage/a.mp4", IMAGES)


def test_numbered_events_files_have_separate_databases_and_totals(video, tmp_path):
    for name in ("door.1", "door.2"):
        run_watch(video, *DOOR, "--events", tmp_path / name)
        assert len(read_events(tmp_path / name, "cross")) == len(DIRECTIONS)
    assert (tmp_path / "door.1.totals.csv").read_text() == (tmp_path / "door.2.totals.csv").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no FIFOs and no paths of descriptors.")
@pytest.mark.parametrize("name", ["fifo", "stdout"])
def test_events_path_that_is_no_regular_file_is_refused_without_new_files(name, video, tmp_path, capsys):
    os.mkfifo(tmp_path / "fifo")
    with (tmp_path / "redirected.txt").open("w") as file:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        expected_paths = set(tmp_path.iterdir())
        with pytest.raises(SystemExit, match="2"):
            run_watch(video, *DOOR, "--events", tmp_path / name)
    assert "not a regular file" in capsys.readouterr().err
    assert set(tmp_path.iterdir()) == expected_paths


def test_export_reads_a_database_in_a_read_only_directory(video, tmp_path, monkeypatch, capsys):
    directory = tmp_path / "archive #1"
    run_watch(video, *DOOR, "--events", directory / "e.jsonl")
    modification_time = directory.stat().st_mtime_ns
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Permissions do not bind root.
    directory.chmod(0o555)
    try:
        run_watch("--database", directory / "e.db", "--export", "-")
    finally:
        directory.chmod(0o755)
    assert capsys.readouterr().out == (directory / "e.totals.csv").read_text()
    assert directory.stat().st_mtime_ns == modification_time
