import datetime
import json
import math
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from stub_scene import DOOR, HALL, draw_frames, read_counts, read_events, read_rows, run_watch, sum_column, write_video

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.storage import database as database_module
from adaptdet_runtime.storage.database import Database
from adaptdet_runtime.storage.groups import LineGroup
from adaptdet_runtime.storage.history import History
from adaptdet_runtime.storage.hours import Hour
from adaptdet_runtime.storage.totals import COUNT_DTYPE, compute_hour_totals, merge_totals

pytestmark = pytest.mark.usefixtures("stub_detector", "set_timezone")
IMAGES, DIRECTIONS = draw_frames(3, seconds=14)
NET_COUNT = DIRECTIONS.count("in") - DIRECTIONS.count("out")
MOVED_HALL = ("--zone", "hall=0,0 60,0 60,180 0,180")
DAY_START = datetime.datetime(2027, 1, 31, tzinfo=datetime.UTC).timestamp()


@pytest.fixture
def events(tmp_path, stub_detector, set_timezone):
    """The events of the same clip at 02:30, 03:30 and 04:30, and of an empty one at 05:30."""
    for hour, images in ((2, IMAGES), (3, IMAGES), (4, IMAGES), (5, np.full_like(IMAGES[:10], 40))):
        write_video(tmp_path / f"shop/20270131_0{hour}3000.mp4", images)
    path = tmp_path / "events.jsonl"
    run_watch(tmp_path / "shop", *DOOR, *HALL, "--inside", "room=door", "--inside-reset", "04:00", "--events", path)
    return path


def test_queries_agree_with_the_events(events):
    assert NET_COUNT
    assert [int(row["inside"]) for row in read_rows(events) if row["name"] == "door"] == [
        NET_COUNT,
        2 * NET_COUNT,
        NET_COUNT,
        NET_COUNT,
    ]
    assert read_events(events, "cross")[-1]["inside"] == {"room": NET_COUNT}
    assert [row["observed_seconds"] for row in read_rows(events)] == ["14.0"] * 6 + ["2.0"] * 2
    dwells = [event["dwell"] for event in read_events(events, "leave")]
    with closing(Database(events.with_suffix(".db"), read_only=True)) as database:
        history = History(database)
        day = (DAY_START, DAY_START + 86400)
        door, hall = history.read_totals(*day, "day")
        assert (door.inward, door.outward, hall.entered) == (
            3 * DIRECTIONS.count("in"),
            3 * DIRECTIONS.count("out"),
            len(dwells),
        )
        assert (hall.mean_dwell, hall.median_dwell) == pytest.approx((np.mean(dwells), np.median(dwells)))
        assert hall.mean_occupancy == pytest.approx(sum(dwells) / 44, abs=1e-3)
        assert history.read_totals(*day, "hour", "shop", "hall") == history.read_totals(*day)[1::2]
        assert history.read_running_totals("shop")["hall"] == (0, 0, len(dwells))
        assert history.read_dwell_quantiles("shop", "hall", *day, [0, 1]) == pytest.approx([min(dwells), max(dwells)])
        assert history.read_inside(LineGroup("room", [("shop", "door")]), day[1] - 1) == 3 * NET_COUNT
        assert len(history.read_counts("shop", "door", *day)) == 3 * len(DIRECTIONS)
        assert history.read_outages("shop", DAY_START, DAY_START + 4 * 3600)[0] == pytest.approx(
            (DAY_START + 9014, DAY_START + 12600), abs=0.01
        )
        trajectories = history.read_trajectories("shop", *day)
        durations = [np.ptp(trajectories.seconds[trajectories.track == track]) for track in set(trajectories.track)]
        assert len(durations) == 3 * len(DIRECTIONS)
        assert len(set(history.read_trajectories("shop", *day, limit=2).track)) == 2
        assert history.read_heat_map("shop", *day).sum() == pytest.approx(sum(durations), rel=0.35)
        assert (
            history.read_events(kinds=["cross"], limit=1, newest_first=True)[0][1] == read_events(events, "cross")[-1]
        )
        assert history.read_totals(-math.inf, math.inf, camera="' OR 1 --") == []


def test_moved_zone_replaces_its_history_and_moving_it_back_restores_it(events, tmp_path, capsys):
    original_rows = [row | {"inside": ""} for row in read_rows(events)]
    run_watch(tmp_path / "shop", *DOOR, *MOVED_HALL, "--events", tmp_path / "direct.jsonl")
    for file in sorted((tmp_path / "shop").iterdir())[:-1]:
        file.unlink()
    capsys.readouterr()
    run_watch("--events", events, *DOOR, *MOVED_HALL, "--export", "-")
    assert capsys.readouterr().out == (tmp_path / "direct.totals.csv").read_text()
    run_watch(tmp_path / "shop", "--name", "shop", *DOOR, *MOVED_HALL, "--events", events)
    assert read_rows(events) == read_rows(tmp_path / "direct.jsonl") != original_rows
    assert [event["name"] for event in read_events(events, "recount")] == ["hall"]
    run_watch(tmp_path / "shop", "--name", "shop", *HALL, "--events", events)
    assert read_rows(events) == original_rows


def test_minimum_stay_drops_the_short_visits(events, tmp_path):
    long_dwells = [event["dwell"] for event in read_events(events, "leave") if event["dwell"] >= 4]
    assert 0 < len(long_dwells) < len(read_events(events, "leave"))
    run_watch(tmp_path / "shop", *HALL, "--min-stay", "4", "--events", events)
    assert sum_column(events, "entered") == len(long_dwells)


def test_export_selects_a_range_and_overwrites_nothing(events, tmp_path, capsys):
    arguments = ("--database", events.with_suffix(".db"), "--since", "2027-01-31T03:00", "--until", "2027-01-31T04:00")
    run_watch(*arguments, "--by", "event", "--export", tmp_path / "counts.jsonl")
    exported = [json.loads(line) for line in (tmp_path / "counts.jsonl").read_text().splitlines()]
    assert sorted(event["direction"] for event in exported if event["event"] == "cross") == DIRECTIONS
    with pytest.raises(SystemExit, match="2"):
        run_watch(*arguments, "--export", events)
    assert "would be overwritten" in capsys.readouterr().err


def test_renamed_line_takes_its_history_along(events, tmp_path):
    expected = {
        (hour, name.replace("door", "entrance")): counts for (hour, name), counts in read_counts(events).items()
    }
    run_watch(tmp_path / "shop", "--line", DOOR[1].replace("door", "entrance"), *HALL, "--events", events)
    assert read_counts(events) == expected


@pytest.mark.parametrize("line", [DOOR, ("--line", "door=120,180,120,0")], ids=["unchanged", "reversed"])
def test_deleted_database_is_rebuilt_from_the_files(line, events, tmp_path):
    run_watch(tmp_path / "shop", *line, *HALL, "--events", events)
    counts = {key: values for key, values in read_counts(events).items() if any(values)}
    shutil.move(events.with_suffix(".db"), tmp_path / "lost")
    run_watch(tmp_path / "shop", *line, *HALL, "--events", events)
    assert {key: values for key, values in read_counts(events).items() if any(values)} == counts


@pytest.mark.parametrize("seed", range(5))
def test_hourly_totals_match_a_direct_computation(seed):
    random = np.random.default_rng(seed)
    counts = np.zeros(900, COUNT_DTYPE)
    counts["seconds"] = random.uniform(0, 3 * 3600, 900)
    counts["dwell"] = random.lognormal(4, 1.5, 900).clip(max=counts["seconds"])
    counts["sign"] = -1
    counts["track"] = 1
    parts = [compute_hour_totals(counts, Hour(start, start + 3600, "", 0, ""), 3600, True) for start in (0, 3600, 7200)]
    totals = merge_totals(parts)
    starts = counts["seconds"] - counts["dwell"]
    assert totals.max_occupancy == ((starts <= starts[:, None]) & (counts["seconds"] > starts[:, None])).sum(1).max()
    assert (totals.occupied_seconds, totals.dwell_seconds) == pytest.approx([counts["dwell"].sum()] * 2)
    assert totals.median_dwell == pytest.approx(np.median(counts["dwell"]), rel=0.03)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("CREATE TABLE notes (text)", "another program's"),
        ("PRAGMA user_version = 99", "newer"),
        (None, "not an adaptdet"),
    ],
)
def test_unusable_database_is_refused_and_unchanged(statement, cause, tmp_path):
    path = tmp_path / "a.db"
    if cause == "newer":
        Database(path).close()
    if statement:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    else:
        path.write_text("my notes\n" * 100)
    data = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        Database(path)
    assert path.read_bytes() == data


def test_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    with closing(Database(tmp_path / "a.db")) as database:
        database.set_value("key", [1])
        with pytest.raises(InputError, match="Another run"):
            Database(tmp_path / "a.db")
        with closing(Database(tmp_path / "a.db", read_only=True)) as reader:
            assert reader.get_value("key") == [1]


def test_migration_is_applied_once_and_keeps_the_data(tmp_path, monkeypatch):
    with closing(Database(tmp_path / "a.db")) as database:
        database.set_value("key", 1)
    monkeypatch.setattr(
        database_module, "MIGRATIONS", [*database_module.MIGRATIONS, ["UPDATE state SET value = value + 1"]]
    )
    for _ in range(2):
        with closing(Database(tmp_path / "a.db")) as database:
            assert database.get_value("key") == 2
