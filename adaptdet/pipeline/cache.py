"""A disk cache of scans, keyed by the video's content, the model, its settings and the scanning code."""

import hashlib
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

import adaptdet_runtime
from adaptdet.boxes import Detections
from adaptdet.detectors.base import Detector
from adaptdet.io.video import Frame, Video
from adaptdet.mining.appearance import compute_colour_descriptors
from adaptdet.plugins import hash_external_code
from adaptdet.progress import track_progress
from adaptdet.scene.cuts import CutScorer, mark_cuts
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_atomically

# The source files that determine a scan's result, as glob patterns by package directory
SCANNING_CODE = {
    Path(__file__).parents[1]: ("boxes.py", "detectors/**/*.py", "features/*.py", "kernels/**/*.py", "scene/*.py"),
    Path(adaptdet_runtime.__file__).parent: ("geometry.py", "detection/*.py", "video/*.py"),
}
CHECKPOINT_SECONDS = 10.0
BATCH_FRAMES = 60
MAX_DETECTIONS = 200_000_000  # 7 GB, or 90 boxes in every frame of a day


@dataclass(frozen=True, eq=False)
class _Chunk:
    """The scan of F frames, with N detections."""

    detections: Detections
    frames: Tensor  # (F,) frame numbers
    cut_scores: Tensor  # (F,) each frame's change from the one before. Zero unless the scan is for tracking.
    colours: Tensor  # (N, D) colour descriptors. D is 0 unless the scan is for tracking.

    @classmethod
    def cat(cls, chunks: list["_Chunk"]) -> "_Chunk":
        return cls(
            Detections.cat(chunk.detections for chunk in chunks),
            torch.cat([torch.empty(0, dtype=torch.int64), *(chunk.frames for chunk in chunks)]),
            torch.cat([torch.empty(0), *(chunk.cut_scores for chunk in chunks)]),
            torch.cat([chunk.colours for chunk in chunks] or [torch.empty(0, 0)]),
        )

    @classmethod
    def read(cls, path: Path) -> "_Chunk":
        columns = load(path.read_bytes())
        extras = [columns.pop(name) for name in ("scanned", "jumps", "colours")]
        return cls(Detections(**columns), *extras)  # type: ignore[arg-type]

    def write(self, directory: Path) -> None:
        extras = {"scanned": self.frames, "jumps": self.cut_scores, "colours": self.colours}
        data = save(self.detections.get_columns() | extras)
        name = f"{int(self.frames[0]):09d}-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(data)

    def select(self, frame_indices: Tensor, rows: Tensor) -> "_Chunk":
        frames = self.frames[frame_indices]
        return _Chunk(self.detections[rows], frames, self.cut_scores[frame_indices], self.colours[rows])


@dataclass(frozen=True)
class CachedScan:
    """`Detector.scan`, computed once per frame even across processes, and checkpointed while it runs.

    Both calls raise `InputError` if a video gives more than `MAX_DETECTIONS` boxes.
    """

    directory: Path
    reader: str  # Part of the key, because decoders give slightly different pixels
    cache_misses: list[int] = field(default_factory=list)  # For each call, the number of frames that it scanned

    def __call__(self, detector: Detector, video: Video, description: str = "Detecting") -> Detections:
        # The key omits the frame selection, so that all selections of one source share an entry.
        entry_directory = self._get_entry_directory(detector, video.select(range(0)))
        return self._scan_with_lock(detector, video, entry_directory, description, None).detections

    def scan_for_tracking(
        self, detector: Detector, video: Video, description: str = "Detecting"
    ) -> tuple[Detections, Video, Tensor]:
        """Return the detections, the video with its scene cuts marked, and (N, D) colour descriptors, in one pass."""
        entry_directory = self._get_entry_directory(detector, video)
        result = self._scan_with_lock(detector, video, entry_directory, description, CutScorer())
        return result.detections, mark_cuts(video, result.cut_scores), result.colours

    def _get_entry_directory(self, detector: Detector, video: Video) -> Path:
        inputs = (detector.to_file().compute_fingerprint(), video.compute_fingerprint(), detector.device.type)
        key = (*inputs, self.reader, _hash_scanning_code(), hash_external_code(detector.modules()))
        return self.directory / hashlib.sha256(repr(key).encode()).hexdigest()

    def _scan_with_lock(
        self, detector: Detector, video: Video, directory: Path, description: str, cut_scorer: CutScorer | None
    ) -> _Chunk:
        directory.mkdir(parents=True, exist_ok=True)
        numbers = torch.tensor(list(video.numbers), dtype=torch.int64)
        with FileLock(directory / "lock"):
            chunks, is_missing = _read_cached_chunks(directory, numbers)
            if is_missing.any():
                batches = _scan_batches(detector, video, numbers, is_missing, description, cut_scorer)
                cached_count = sum(len(chunk.detections) for chunk in chunks)
                chunks += _write_checkpoints(batches, directory, cached_count, video.name)
        self.cache_misses.append(int(is_missing.sum()))
        result = _Chunk.cat(chunks)
        if not (result.frames.diff() > 0).all():
            result = result.select(result.frames.argsort(), result.detections.frames.argsort(stable=True))
        return replace(result, detections=replace(result.detections, probabilities=detector.probabilities))


def _read_cached_chunks(directory: Path, numbers: Tensor) -> tuple[list[_Chunk], Tensor]:
    """Return the cached scans of the (F,) ascending frame `numbers`, and an (F,) mask of the frames without one."""
    chunks = []
    is_missing = torch.ones_like(numbers, dtype=torch.bool)
    for path in sorted(directory.glob("[0-9]*.safetensors")) if len(numbers) else ():
        with suppress(FileNotFoundError, SafetensorError):  # The frames of a damaged file are scanned again.
            chunk = _Chunk.read(path)
            indices = torch.searchsorted(numbers, chunk.frames).clamp(max=len(numbers) - 1)
            is_needed = (numbers[indices] == chunk.frames) & is_missing[indices]
            is_missing[indices[is_needed]] = False
            chunks.append(chunk.select(is_needed, torch.isin(chunk.detections.frames, chunk.frames[is_needed])))
    return chunks, is_missing


def _scan_batches(
    detector: Detector,
    video: Video,
    numbers: Tensor,
    is_missing: Tensor,
    description: str,
    cut_scorer: CutScorer | None,
) -> Iterator[_Chunk]:
    """Scan the missing frames, of which there is at least one, and yield a chunk per `BATCH_FRAMES` frames."""
    missing_numbers = numbers[is_missing]
    missing_frames = video if is_missing.all() else video.select(missing_numbers)
    pending_images: deque[Tensor] = deque()  # Decoded frames whose detections have not arrived yet

    def observe_frame(frame: Frame) -> Tensor:
        assert cut_scorer
        pending_images.append(frame.image)
        return cut_scorer.observe(frame)

    if cut_scorer:
        for frame in video.select(numbers[numbers < missing_numbers[0]][-1:]):
            cut_scorer.observe(frame)  # A resumed scan needs the previous frame, to detect a cut at its first frame.
        missing_frames = missing_frames.with_transform(observe_frame)
    stream = detector.stream(missing_frames, detector.settings.floor, device="cpu")
    stream = track_progress(stream, description, len(missing_frames))
    for batch_numbers in missing_numbers.split(BATCH_FRAMES):
        parts = []
        colours = []
        for detections in islice(stream, len(batch_numbers)):
            parts.append(detections)
            if cut_scorer:
                colours.append(compute_colour_descriptors(pending_images.popleft(), detections.boxes))
            else:
                colours.append(torch.empty(len(detections), 0))
        cut_scores = [cut_scorer.into.pop(number) if cut_scorer else 0.0 for number in batch_numbers.tolist()]
        yield _Chunk(Detections.cat(parts), batch_numbers, torch.tensor(cut_scores), torch.cat(colours))
    next(stream, None)  # Exhausts the generator, which closes the reader and the progress bar.


def _write_checkpoints(batches: Iterator[_Chunk], directory: Path, box_count: int, video_name: str) -> list[_Chunk]:
    """Merge `batches` into a chunk per `CHECKPOINT_SECONDS`, and write each. `box_count` boxes are already cached."""
    chunks = []
    unsaved_batches = []
    last_write_time = time.monotonic()
    for batch in batches:
        box_count += len(batch.detections)
        if box_count > MAX_DETECTIONS:
            raise InputError(f"{video_name} gives over {MAX_DETECTIONS:,} boxes. Process it in parts, with --frames.")
        unsaved_batches.append(batch)
        if time.monotonic() - last_write_time >= CHECKPOINT_SECONDS:
            chunks.append(_Chunk.cat(unsaved_batches))
            chunks[-1].write(directory)
            unsaved_batches = []
            last_write_time = time.monotonic()
    if unsaved_batches:
        chunks.append(_Chunk.cat(unsaved_batches))
        chunks[-1].write(directory)
    return chunks


@cache
def _hash_scanning_code() -> str:
    digest = hashlib.sha256()
    for package_directory, patterns in SCANNING_CODE.items():
        for path in sorted(path for pattern in patterns for path in package_directory.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
