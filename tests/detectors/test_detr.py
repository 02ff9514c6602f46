import pytest
import torch

from adaptdet import load, open_video
from adaptdet.detectors import detr
from adaptdet.detectors.downloads import FetchError, restrict_hub_access


def test_detr_scores_match_transformers(data, monkeypatch):
    import transformers

    # The library runs in float32.
    monkeypatch.setattr(detr, "autocast_if_supported", lambda _: torch.autocast("cpu", enabled=False))
    try:
        detector = load("detr", overlap=1.0, zoom=1.0)
    except FetchError:
        pytest.skip("needs DETR-R50 in Hugging Face's cache")
    ((_, image),) = open_video(data / "scenes/CAVIAR-corridor").select([100])
    with restrict_hub_access(offline=True):
        model = transformers.DetrForObjectDetection.from_pretrained(detr.REPOSITORY, revision=detr.REVISION).eval()
    processor = transformers.DetrImageProcessor(do_resize=False)
    with torch.no_grad():
        outputs = model(**processor(images=image.numpy(), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.9, [image.shape[:2]])
    expected_scores = expected["scores"][expected["labels"] == detr.PERSON_CLASS].sort(descending=True).values
    assert len(expected_scores) > 2
    torch.testing.assert_close(detector.detect(image).scores, expected_scores, atol=1e-3, rtol=0)
