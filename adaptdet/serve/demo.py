"""The files of `adaptdet serve --demo`: a drawn video, and a config file that counts it in a loop."""

from pathlib import Path

from adaptdet.demo import make_demo_scene
from adaptdet.progress import track_progress
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.video.writer import VideoWriter
from adaptdet_runtime.web.configuration import write_private_file

VIDEO_FILE = "demo-square.mp4"
VIDEO_SECONDS = 60
FPS = 10
CONFIG = f"""\
# Written by `adaptdet serve --demo`.
events: events.jsonl
cameras:
  Demo square:
    source: {VIDEO_FILE}
    loop: true
    lines:
      Gate: [400, 170, 400, 450]
    zones:
      Stall: [[520, 250], [760, 250], [790, 430], [500, 430]]
alerts:
  Busy stall: {{when: occupancy, camera: Demo square, zone: Stall, more_than: 1, seconds: 2, cooldown: 60}}
"""


def write_demo(config_path: Path) -> None:
    """Write the config file and the video beside it, unless an earlier demo has.

    Raises:
        InputError: if `config_path` exists and is not a demo's, since drawn people must not enter real counts.
    """
    video_path = config_path.with_name(VIDEO_FILE)
    if config_path.exists():
        if not video_path.exists():
            raise InputError(f"{config_path} already exists. Run --demo with no DIRECTORY, or with a new one.")
        return
    scene = make_demo_scene(
        seconds=VIDEO_SECONDS, fps=FPS, size=(800, 450), heights=(80, 170), people=5, fixture_count=0
    )
    with write_atomically(video_path) as temporary, VideoWriter(temporary, FPS) as writer:
        for index, image in track_progress(scene.video, "Drawing the demo"):
            writer.add(image.numpy(), index / FPS)
    write_private_file(config_path, CONFIG)
