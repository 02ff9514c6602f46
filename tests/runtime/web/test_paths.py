import numpy as np
import pytest

from adaptdet_runtime.counting.events import count_trajectories
from adaptdet_runtime.counting.shapes import Line
from adaptdet_runtime.counting.trajectories import NO_POINTS, Trajectories
from adaptdet_runtime.web.images import blur_boxes
from adaptdet_runtime.web.paths import find_weak_areas, intersects_areas, list_paths, suggest_lines

SIZE = (1200, 900)


def make_tracks(endpoints):
    """One straight track of 30 points for each (start, end)."""
    positions = np.concatenate([np.linspace(start, end, 30) for start, end in endpoints]).astype(np.float32)
    frames = np.arange(len(positions))
    sizes = np.full(len(frames), 80, np.float32)
    return Trajectories(frames // 30 + 1, frames / 2, frames, *positions.T, sizes, frames % 30 == 29)


@pytest.mark.parametrize("seed", range(4))
def test_suggestion_counts_main_flow(seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, np.pi)
    step = 350 * np.array([np.cos(angle), np.sin(angle)])
    centres = rng.normal((600, 450), 30, (40, 2))
    points = make_tracks([(centre - step, centre + step) for centre in centres])

    (line,) = suggest_lines(points, SIZE, [])

    assert len(count_trajectories(points, [line])[line.name]) == 40
    assert suggest_lines(points, SIZE, [line]) == []


def test_weak_area_is_where_tracks_break_and_not_at_doorway():
    through = [((10, 450), (1190, 450))] * 10
    broken = [((10, 450), (630, 450)), ((660, 450), (1190, 450))] * 5
    into_doorway = [((10, 150), (450, 150))] * 20

    areas = find_weak_areas(make_tracks(through + broken + into_doorway), SIZE)

    assert areas.tolist() == [[600, 400, 700, 500]]
    assert intersects_areas(Line.parse("a", "650,0,650,900"), areas)
    assert not intersects_areas(Line.parse("a", "300,0,300,900"), areas)


def test_empty_history_gives_empty_results():
    assert (
        list_paths(NO_POINTS) == suggest_lines(NO_POINTS, SIZE, []) == find_weak_areas(NO_POINTS, SIZE).tolist() == []
    )


def test_blur_removes_detail_only_in_boxes():
    original = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)
    image = original.copy()
    blur_boxes(image, np.array([[-10.0, 10, 30, 70], [500, 500, 600, 600]]))
    assert image[10:70, :30].std() < original.std() / 5
    assert (image[:, 45:] == original[:, 45:]).all()
