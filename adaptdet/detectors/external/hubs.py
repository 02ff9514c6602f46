"""Pre-trained detectors that torchvision and Hugging Face publish by name."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adaptdet.detectors.downloads import announce_download, fetch_hub_files, restrict_hub_access
from adaptdet.detectors.external.layouts import convert_to_corners
from adaptdet.detectors.external.sources import Source, find_person_classes
from adaptdet_runtime.errors import InputError, get_first_line
from adaptdet_runtime.files import hash_file

# These replace the libraries' own limits, which lose people in a crowd.
MIN_SCORE = 0.02
MAX_BOX_COUNT = 1000
HUB_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


class TorchvisionSource(Source):
    """A torchvision detector with its default weights. It applies its own NMS."""

    scheme = "torchvision"
    max_iou = 1.0

    def __init__(self, name: str) -> None:
        from torchvision import models

        super().__init__(name)
        known_names = models.list_models(models.detection)
        if name not in known_names:
            raise InputError(f"torchvision has no detector {name!r}. It has {', '.join(known_names)}.")
        weights = models.get_model_weights(name).DEFAULT
        cache_directory = Path(torch.hub.get_dir(), "checkpoints")
        if not (cache_directory / Path(weights.url).name).is_file():
            announce_download(f"torchvision's {name}", weights.url, cache_directory)
        try:
            self.model = models.get_model(name, weights=weights).eval()
        except (OSError, RuntimeError) as error:
            raise InputError(f"torchvision's {name} could not be fetched: {get_first_line(error)}") from None
        self.person_class = weights.meta["categories"].index("person")
        transform = self.model.transform
        side = max(transform.fixed_size) if transform.fixed_size else transform.min_size[-1]  # Tiles are square.
        self.input_side = side
        self.image_seconds = 0.2 if side <= 320 else 2.5
        head = getattr(self.model, "roi_heads", self.model)
        head.score_thresh = MIN_SCORE
        head.detections_per_img = MAX_BOX_COUNT

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        (outputs,) = self.model.to(image.device)([image.permute(2, 0, 1) / 255])
        is_person = outputs["labels"] == self.person_class
        return outputs["boxes"][is_person], outputs["scores"][is_person]


class HuggingFaceSource(Source):
    """A model of the DETR family, from the hub or from a directory."""

    scheme = "hf"
    max_iou = 1.0
    image_seconds = 2.5

    def __init__(self, name: str) -> None:
        super().__init__(name)
        import transformers

        directory = Path(name).expanduser()
        is_local = directory.is_dir()
        try:
            if not is_local:
                directory = fetch_hub_files(name, HUB_FILES)
            with restrict_hub_access(offline=True):
                self.processor = transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
                config = transformers.AutoConfig.for_model(**_read_config(directory))
                self.model = transformers.AutoModelForObjectDetection.from_pretrained(
                    directory, config=config, trust_remote_code=False, use_safetensors=True
                ).eval()
        except (OSError, ValueError, TypeError, ImportError) as error:
            cause = get_first_line(error)
            raise InputError(f"{name} could not be loaded as a Hugging Face detector: {cause}") from None
        class_names = {int(index): label for index, label in self.model.config.id2label.items()}
        self.person_classes = find_person_classes(class_names, name)
        self.version = _hash_model_files(directory) if is_local else directory.name  # Or the commit hash

    def to_reference(self) -> dict[str, str]:
        return super().to_reference() | {"version": self.version}

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Post-process as the library does, without its limit on the number of boxes."""
        inputs = self.processor(images=image.cpu().numpy(), input_data_format="channels_last", return_tensors="pt")
        outputs = self.model.to(image.device)(**inputs.to(image.device))
        logits = outputs.logits[0].cpu()
        if logits.shape[1] > len(self.model.config.id2label):  # The last class means "no object".
            scores = logits.softmax(1)[:, :-1]
            scores = scores * (scores == scores.amax(1, keepdim=True))
        else:
            scores = logits.sigmoid()
        boxes = torch.from_numpy(convert_to_corners(outputs.pred_boxes[0].numpy(force=True)))
        return boxes * boxes.new_tensor([image.shape[1], len(image)] * 2), scores[:, self.person_classes].amax(1)


def _read_config(directory: Path) -> dict[str, Any]:
    """Read config.json, with a timm backbone spelled out: transformers would ask the hub about a bare name."""
    config = dict(json.loads((directory / "config.json").read_bytes()))
    if config.get("use_timm_backbone", True) and config.get("backbone_kwargs") and not config.get("backbone_config"):
        backbone = {"model_type": "timm_backbone", "backbone": config.pop("backbone", None)}
        config["backbone_config"] = backbone | config.pop("backbone_kwargs")
    return config


def _hash_model_files(directory: Path) -> str:
    paths = sorted([*directory.glob("*.safetensors"), *directory.glob("*.json")])
    return hashlib.sha256("".join(map(hash_file, paths)).encode()).hexdigest()
