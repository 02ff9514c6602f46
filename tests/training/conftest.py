import json

import pytest
from PIL import Image

from adaptdet.demo import small_scene


@pytest.fixture(scope="session")
def write_image_set(tmp_path_factory):
    """A function that draws a training set, and returns its COCO file and its directory of negative images."""

    def write_files(seeds, frames_per_scene, extra_boxes=(), **scene_options):
        directory = tmp_path_factory.mktemp("image_set")
        (directory / "negatives").mkdir()
        images = []
        labels = []
        for seed in seeds:
            video, people, visibility = small_scene(seed, **scene_options)
            for number, image in video.spread(frames_per_scene):
                image_id = len(images)
                images.append({"id": image_id, "file_name": f"{image_id}.png"})
                Image.fromarray(image.numpy()).save(directory / f"{image_id}.png")
                for x1, y1, x2, y2 in people.boxes[(people.frames == number) & (visibility > 0.8)].tolist():
                    labels.append({"image_id": image_id, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]})
            (frame,) = small_scene(seed, people=0, fixture_count=0).video.select([0])
            Image.fromarray(frame.image.numpy()).save(directory / "negatives" / f"{seed}.png")
        labels += [{"image_id": 0, "category_id": 1, "bbox": box} for box in extra_boxes]
        document = {"categories": [{"id": 1, "name": "person"}], "images": images, "annotations": labels}
        (directory / "people.json").write_text(json.dumps(document))
        return directory / "people.json", directory / "negatives"

    return write_files
