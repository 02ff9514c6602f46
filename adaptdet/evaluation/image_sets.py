"""Score a detector on labelled still images."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.evaluation.curves import Evaluation
from adaptdet.evaluation.protocol import evaluate
from adaptdet.io.images import read_image
from adaptdet.io.labels import read_image_set
from adaptdet.io.labels.table import Label, build_labels
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress


def evaluate_image_set(
    detect: Callable[[Tensor], Detections], coco_json: Path | str, min_height: float = 50
) -> Evaluation:
    """Run a detector on every image of a COCO set, on all cores, and score it with `evaluate`.

    Args:
        detect: maps an (H, W, 3) uint8 image to its detections. A whole curve needs the low scores too.
        coco_json: the set's annotation file.
        min_height: shorter people become ignore regions.
    """
    images = read_image_set(coco_json)
    rows = [
        Label(number, box, ignored=ignored)
        for number, image in enumerate(images)
        for boxes, ignored in ((image.boxes, False), (image.ignored, True))
        for box in boxes.tolist()
    ]
    outputs = track_progress(map_parallel(lambda image: detect(read_image(image.path)), images), "Scoring", len(images))
    detections = Detections.cat(output.to("cpu").with_frame_number(number) for number, output in enumerate(outputs))
    return evaluate(detections, build_labels(rows, coco_json, range(len(images))), min_height=min_height)
