"""The installable peers, on one core, from a decoded frame to suppressed boxes, for people from 50 px."""

import shutil
import subprocess
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.measure import Cost, get_peak_megabytes, measure_min_time

MIN_HEIGHT = 50
# A person's height in each detector's window. The frame is enlarged just enough to match it, as it is for ours.
HOG_PERSON_HEIGHT = 96
DPM_PERSON_HEIGHT = 120
YOLOX_SIDE = 416
YOLO_SIDE = 640
YOLO11N_PATH = "models/yolo11n_int8/yolo11n.xml"


class MissingPeerError(Exception):
    """A peer is not installed. The message is the command that installs it."""


def measure_opencv_hog(frames_path: Path) -> Cost:
    cv2 = _import_opencv()
    if not hasattr(cv2, "HOGDescriptor"):
        raise MissingPeerError("pip install opencv-contrib-python-headless")
    hog = cv2.HOGDescriptor()
    zoom = HOG_PERSON_HEIGHT / MIN_HEIGHT
    hog.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())

    def detect(image: np.ndarray) -> None:
        enlarged = cv2.resize(image, None, fx=zoom, fy=zoom)
        hog.detectMultiScale(enlarged, hitThreshold=-0.5, winStride=(8, 8), padding=(16, 16), scale=1.05)

    return _measure_frames(detect, frames_path, repeat_count=1)


def measure_yolox_nano(frames_path: Path, model: Path) -> Cost:
    if not find_spec("onnxruntime"):
        raise MissingPeerError("pip install onnxruntime")
    import onnxruntime

    cv2 = _import_opencv()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    cells = np.array([(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex((YOLOX_SIDE // stride,) * 2)])
    input_name = session.get_inputs()[0].name
    planes = np.full((1, 3, YOLOX_SIDE, YOLOX_SIDE), 114, np.float32)

    def detect(image: np.ndarray) -> None:
        zoom = YOLOX_SIDE / max(image.shape[:2])
        resized = cv2.resize(image, None, fx=zoom, fy=zoom)
        planes[0, :, : resized.shape[0], : resized.shape[1]] = resized.transpose(2, 0, 1)
        rows = session.run(None, {input_name: planes})[0][0]
        scores = rows[:, 4] * rows[:, 5]
        rows, anchors, scores = (column[scores > 0.01] for column in (rows, cells, scores))
        centres = (rows[:, :2] + anchors[:, :2]) * anchors[:, 2:]
        sizes = np.exp(rows[:, 2:4]) * anchors[:, 2:]
        cv2.dnn.NMSBoxes(np.hstack([centres - sizes / 2, sizes]) / zoom, scores, 0.01, 0.45)

    return _measure_frames(detect, frames_path, repeat_count=5)


def load_yolo11n(model: Path) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Return a function from an RGB frame to people's boxes and scores.

    It runs in int8 under OpenVINO, with Ultralytics' defaults.
    """
    if not find_spec("openvino"):
        raise MissingPeerError("pip install openvino")
    import openvino

    cv2 = _import_opencv()
    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    planes = request.get_input_tensor().data

    def detect(image: np.ndarray, threshold: float = 0.25) -> tuple[np.ndarray, np.ndarray]:
        zoom = YOLO_SIDE / max(image.shape[:2])
        resized = cv2.resize(image, None, fx=zoom, fy=zoom)
        top, left = ((YOLO_SIDE - side) // 2 for side in resized.shape[:2])
        planes[:] = 114 / 255
        for plane, channel in zip(planes[0], cv2.split(resized), strict=True):
            np.multiply(
                channel, np.float32(1 / 255), out=plane[top : top + len(resized), left : left + resized.shape[1]]
            )
        request.infer()
        cells = request.get_output_tensor().data[0, :5]
        cells = cells[:, cells[4] >= threshold].T
        corners = cells[:, :2] - cells[:, 2:4] / 2 - np.float32([left, top])
        indices = np.array(cv2.dnn.NMSBoxes(np.hstack([corners, cells[:, 2:4]]), cells[:, 4], 0, 0.7), int)[:300]
        return np.hstack([corners, corners + cells[:, 2:4]])[indices] / zoom, cells[indices, 4]

    return detect


def make_bytetrack(
    threshold: float, fps: float, lost_seconds: float = 1.0
) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Return a function from a frame's boxes and scores to the tracked boxes and their identities.

    Args:
        lost_seconds: the timeout of a lost track. The default is the library's.
    """
    if not find_spec("trackers"):
        raise MissingPeerError("pip install trackers")
    import supervision
    import trackers

    lost_frame_count = round(30 * lost_seconds)  # The library scales it from 30 frames a second to `fps`.
    tracker = trackers.ByteTrackTracker(
        lost_frame_count, frame_rate=fps, track_activation_threshold=threshold, high_conf_det_threshold=threshold
    )

    def update(boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tracked = tracker.update(supervision.Detections(boxes, confidence=scores, class_id=np.zeros(len(scores), int)))
        return tracked.xyxy[tracked.tracker_id >= 0], tracked.tracker_id[tracked.tracker_id >= 0]

    return update


def measure_yolo11n_tracking(file: Path, model: Path, frame_count: int) -> float:
    """Return the milliseconds a frame to decode, detect and track with ByteTrack. Counting is left out."""
    import av

    detect = load_yolo11n(model)
    update = make_bytetrack(0.3, 10)
    with av.open(str(file)) as container:
        images = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
        detect(next(images))
        start = time.process_time()
        count = len([update(*detect(image, 0.1)) for image in islice(images, frame_count)])
    return 1000 * (time.process_time() - start) / count


def measure_opencv_dpm(frames_path: Path, model: Path) -> Cost:
    program = frames_path.with_name("opencv_dpm")
    source = Path(__file__).with_name("opencv_dpm.cpp")
    if not program.exists():
        libraries = ["-I/usr/include/opencv4", "-lopencv_dpm", "-lopencv_imgproc", "-lopencv_core"]
        build_command = ["g++", "-O2", str(source), *libraries, "-o", str(program)]
        if not shutil.which("g++") or subprocess.run(build_command, capture_output=True).returncode:
            raise MissingPeerError("apt install g++ libopencv-contrib-dev")
    images = _load_bgr_frames(frames_path)
    times = []
    command = [program, model, *map(str, (*images.shape[1:3], DPM_PERSON_HEIGHT / MIN_HEIGHT))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for image in (images[0], *images):
            process.stdin.write(image.tobytes())
            process.stdin.flush()
            times.append(float(process.stdout.readline().split()[0]))
        return Cost(float(np.mean(times[1:])), get_peak_megabytes(process.pid))


def _import_opencv():  # noqa: ANN202
    if not find_spec("cv2"):
        raise MissingPeerError("pip install opencv-contrib-python-headless")
    import cv2

    cv2.setNumThreads(1)
    return cv2


def _load_bgr_frames(frames_path: Path) -> np.ndarray:
    return np.ascontiguousarray(np.load(frames_path)[..., ::-1])


def _measure_frames(detect: Callable[[np.ndarray], None], frames_path: Path, repeat_count: int) -> Cost:
    images = _load_bgr_frames(frames_path)
    return Cost(
        measure_min_time(lambda: [detect(image) for image in images], repeat_count) / len(images), get_peak_megabytes()
    )
