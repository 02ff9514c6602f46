"""Take the tests and benchmarks to a GPU host with no network. docs/speed.md lists what the host must have.

python -m benchmarks.kit pack DIRECTORY [PYTHON_VERSION]    here: wheels, a re-encoded clip, its labels and a model
python -m benchmarks.kit unpack DIRECTORY                   there, with no network
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

MAX_BYTES = 40 * 2**20
SCENE = "scenes/PETS09-S2L2"
DATA_FILES = "models/inriaperson_final.mat", "cameras/splits.csv", f"{SCENE}/gt/gt.txt", f"{SCENE}/seqinfo.ini"
PIP = sys.executable, "-m", "pip", "--quiet"
SOURCE_ONLY_PACKAGE = "antlr4-python3-runtime==4.9.*"
# Their dependencies would include NumPy or torch, so the others that they need are in the next list.
PACKAGES_WITHOUT_DEPENDENCIES = "hydra-core>=1.3.2,<1.4", "omegaconf==2.3.*", "kornia"
PACKAGES = "defusedxml", "filelock", "jinja2", "kornia-rs", "platformdirs", "pydantic", "pyyaml", "rich", "safetensors"
TEST_PACKAGES = "hypothesis", "pytest"


def pack_kit(directory: Path, python: str = f"{sys.version_info.major}.{sys.version_info.minor}") -> None:
    import av

    import adaptdet
    from adaptdet.io.datasets import locate

    wheels = directory / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    download = *PIP, "download", "--dest", wheels, "--only-binary=:all:", "--python-version", python
    subprocess.run([*PIP, "wheel", "--wheel-dir", wheels, "--no-deps", SOURCE_ONLY_PACKAGE], check=True)
    subprocess.run([*download, "--no-deps", *PACKAGES_WITHOUT_DEPENDENCIES], check=True)
    subprocess.run([*download, *PACKAGES, *TEST_PACKAGES], check=True)
    for name in DATA_FILES:
        (directory / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(locate(name), directory / "data" / name)
    video = adaptdet.open_video(locate(SCENE))
    with av.open(directory / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", Fraction(video.fps), {"crf": "20", "preset": "veryfast"})
        stream.codec_context.width = video.width
        stream.codec_context.height = video.height
        for frame in video:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.image.numpy(), "rgb24")))
        container.mux(stream.encode())
    paths = [directory / "clip.mp4", *(directory / "data" / name for name in DATA_FILES), *wheels.iterdir()]
    byte_count = sum(path.stat().st_size for path in paths)
    if byte_count > MAX_BYTES:
        sys.exit(f"{directory} holds {byte_count / 2**20:.0f} MiB, over the limit of {MAX_BYTES // 2**20}.")
    print(f"{directory} holds {byte_count / 2**20:.0f} MiB.")


def unpack_kit(directory: Path) -> None:
    import cv2

    wheels = sorted(directory.glob("wheels/*.whl"))
    install = *PIP, "install", "--no-index", "--no-deps", "--no-compile", "--target", directory / "site"
    subprocess.run([*install, *wheels], check=True)
    image_directory = directory / "data" / SCENE / "img1"
    image_directory.mkdir(exist_ok=True)
    clip = cv2.VideoCapture(str(directory / "clip.mp4"))
    writes = []
    with ThreadPoolExecutor() as pool:
        while clip.grab():
            writes.append(
                pool.submit(cv2.imwrite, str(image_directory / f"{len(writes) + 1:06}.jpg"), clip.retrieve()[1])
            )
    if not (writes and all(write.result() for write in writes)):
        sys.exit(f"OpenCV could not convert {directory / 'clip.mp4'} to images.")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("pack", "unpack"):
        sys.exit(__doc__)
    {"pack": pack_kit, "unpack": unpack_kit}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
