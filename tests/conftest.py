import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import adaptdet_runtime  # noqa: F401 (it turns off telemetry before any test imports ONNX Runtime)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

DATA = Path(os.environ.get("ADAPTDET_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(scope="session")
def data():
    """The directory of real scenes, models and golden outputs."""
    if not (DATA / "golden").is_dir():
        pytest.skip("needs the real data: set ADAPTDET_DATA")
    return DATA


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADAPTDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ADAPTDET_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def square(tmp_path_factory, private_cache):
    """The drawn square as a file, its labels, and the directory of a short default run on it. Do not change them."""
    from support import SquareScene

    return SquareScene.create(tmp_path_factory.mktemp("square"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
