"""Gather public still-image sets into the directory from which `adaptdet train net` makes the bundled networks.

    python -m benchmarks.gather_stills OUT --voc VOC2007 --penn-fudan PennFudanPed --ccp clothing-co-parsing

OUT gets people.json (COCO), negatives/ (links to images without people) and cutouts/ (people as RGBA).
"""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from defusedxml import ElementTree
from PIL import Image, ImageFilter
from scipy import ndimage
from scipy.io import loadmat

CUTOUT_HEIGHT = 192
Annotation = tuple[Path, list[tuple[list[float], bool]]]  # An image with its boxes, and whether each is ignored


def read_inria(directory: Path) -> Iterator[Annotation]:
    coco = json.loads((directory / "train.json").read_bytes())
    for image in coco["images"]:
        boxes = [label["bbox"] for label in coco["annotations"] if label["image_id"] == image["id"]]
        yield directory / image["file_name"], [(box, False) for box in boxes]


def read_voc(directory: Path) -> Iterator[Annotation]:
    for path in sorted((directory / "Annotations").glob("*.xml")):
        boxes = []
        for element in ElementTree.parse(path).findall("object"):
            if element.findtext("name") == "person":
                x1, y1, x2, y2 = (float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
                boxes.append(([x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1], element.findtext("difficult") == "1"))
        yield directory / "JPEGImages" / f"{path.stem}.jpg", boxes


def read_penn_fudan(directory: Path, cutouts: Path) -> Iterator[Annotation]:
    for path in sorted((directory / "PNGImages").glob("*.png")):
        people = np.array(Image.open(directory / "PedMasks" / f"{path.stem}_mask.png"))
        boxes = []
        for number, (rows, columns) in enumerate(ndimage.find_objects(people), 1):
            boxes.append(([columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start], False))
            if np.isin(people[rows, columns], (0, number)).all() and rows.stop - rows.start > 120:
                save_cutout(path, people == number, cutouts / f"{path.stem}_{number}.png")
        yield path, boxes


def save_cutout(image_path: Path, mask: np.ndarray, output_path: Path) -> None:
    image = Image.open(image_path).convert("RGB")
    alpha = Image.fromarray(255 * mask.astype(np.uint8))
    if alpha.size == image.size and mask.any():
        image.putalpha(alpha.filter(ImageFilter.MinFilter(3)))
        image = image.crop(alpha.getbbox())
        size = max(round(image.width * CUTOUT_HEIGHT / image.height), 1), CUTOUT_HEIGHT
        Image.merge("RGBA", [band.resize(size, Image.Resampling.BILINEAR) for band in image.split()]).save(output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    for flag in ("--voc", "--penn-fudan", "--ccp"):
        parser.add_argument(flag, type=lambda text: Path(text).absolute(), required=True)
    options = parser.parse_args()
    train_directory = Path(os.environ["ADAPTDET_DATA"]).absolute() / "train"
    negatives = options.out / "negatives"
    cutouts = options.out / "cutouts"
    negatives.mkdir(parents=True)
    cutouts.mkdir()

    stills = [
        *read_inria(train_directory / "inria"),
        *read_penn_fudan(options.penn_fudan, cutouts),
        *read_voc(options.voc),
    ]
    for path in [*sorted((train_directory / "negatives").iterdir()), *(path for path, boxes in stills if not boxes)]:
        (negatives / path.name).symlink_to(path)
    for path in sorted((options.ccp / "annotations" / "pixel-level").glob("*.mat")):
        mask = ndimage.binary_opening(loadmat(path)["groundtruth"] > 0, iterations=2)
        save_cutout(options.ccp / "photos" / f"{path.stem}.jpg", mask, cutouts / f"ccp_{path.stem}.png")
    coco: dict[str, list] = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "person"}]}
    for number, (path, boxes) in enumerate(still for still in stills if still[1]):
        coco["images"].append({"id": number, "file_name": str(path)})
        for box, is_ignored in boxes:
            coco["annotations"].append({"image_id": number, "category_id": 1, "bbox": box, "iscrowd": int(is_ignored)})
    (options.out / "people.json").write_text(json.dumps(coco))


if __name__ == "__main__":
    main()
