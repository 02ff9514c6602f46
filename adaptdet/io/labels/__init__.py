"""Readers and writers of labels and detections. Adaptation never imports this package."""

from adaptdet.io.labels.coco import LabelledImage, read_image_set
from adaptdet.io.labels.export import write_coco, write_cvat, write_image_set, write_yolo
from adaptdet.io.labels.formats import read_labels
from adaptdet.io.labels.mot import read_detections, write_detections, write_labels
from adaptdet.io.labels.table import Labels, check_labels_fit

__all__ = [
    "LabelledImage",
    "Labels",
    "check_labels_fit",
    "read_detections",
    "read_image_set",
    "read_labels",
    "write_coco",
    "write_cvat",
    "write_detections",
    "write_image_set",
    "write_labels",
    "write_yolo",
]
