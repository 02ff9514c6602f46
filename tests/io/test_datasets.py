import csv
import hashlib
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from adaptdet.io import datasets
from adaptdet.io.datasets import SOURCES, locate
from adaptdet.io.labels import read_labels
from adaptdet.io.video import open_video
from adaptdet_runtime.errors import InputError

SCENE = "scenes/PETS09-S2L2"
MODEL = "models/a.mat"
XML = b'<dataset><frame number="1"><objectlist><object id="3"><box xc="20" yc="40" w="10" h="60"/></object></objectlist></frame></dataset>'  # noqa: E501


def encode_jpeg(level):
    Image.new("L", (8, 8), level).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


FILES = {
    MODEL: bytes(range(256)) * 40,
    f"{SCENE}/img1/000001.jpg": encode_jpeg(0),
    f"{SCENE}/img1/000002.jpg": encode_jpeg(200),
    f"{SCENE}/gt/labels.xml": XML,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = self.path[1:]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.requests.append((name, start))
        if name not in server.files or start >= len(server.files[name]):
            self.send_error(416 if name in server.files else 404)
            return
        body = server.files[name][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.disconnect_after])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A loopback server, which takes the place of every real address."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = dict(FILES)
    server.requests = []
    server.disconnect_after = None
    server.ranges = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    rows = [f"{name},{hashlib.sha256(body).hexdigest()},{address}/{name}\n" for name, body in FILES.items()]
    (tmp_path / "sources.csv").write_text("file,sha256,url\n" + "".join(rows))
    monkeypatch.setattr(datasets, "SOURCES", tmp_path / "sources.csv")
    monkeypatch.setenv("ADAPTDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ADAPTDET_DATA", raising=False)
    monkeypatch.delenv("ADAPTDET_OFFLINE", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def test_scene_is_downloaded_once_with_labels_and_frame_rate(server):
    video = open_video(locate(SCENE))
    assert (video.name, len(video), video.fps) == ("PETS09-S2L2", 2, 7)
    assert locate(f"{SCENE}/gt/gt.txt").read_text() == "2,3,15.0,10.0,10.0,60.0,1,-1,-1,-1\n"
    assert len(read_labels(locate(SCENE), video)) == 1
    assert sorted(name for name, _ in server.requests) == sorted(FILES.keys() - {MODEL})


def test_data_root_is_preferred_to_download(server, tmp_path, monkeypatch):
    (tmp_path / SCENE / "gt").mkdir(parents=True)
    (tmp_path / SCENE / "gt" / "labels.xml").write_bytes(XML.replace(b'id="3"', b'id="9"'))
    monkeypatch.setenv("ADAPTDET_DATA", str(tmp_path))
    assert locate(SCENE) == tmp_path / SCENE
    assert locate(f"{SCENE}/gt/gt.txt").read_text().startswith("2,9,")
    assert not server.requests


def test_local_alternative_is_preferred_to_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTDET_DATA", str(tmp_path))
    (tmp_path / "copy.mat").touch()
    assert locate(MODEL, "absent.mat", "copy.mat") == tmp_path / "copy.mat"
    assert not server.requests
    assert locate(MODEL, "absent.mat").read_bytes() == FILES[MODEL]


def test_download_is_announced_once_with_its_host(caplog):
    caplog.set_level("INFO", "adaptdet")
    locate(MODEL)
    locate(MODEL)
    assert caplog.text.count(f"Downloading {MODEL} from 127.0.0.1") == 1


def test_broken_download_resumes_within_file(server):
    server.disconnect_after = 3000
    with pytest.raises(InputError, match=r"connection was lost.*Run again to resume"):
        locate(MODEL)
    assert locate(MODEL).read_bytes() == FILES[MODEL]
    assert [start for _, start in server.requests] == [0, 3000, 6000, 9000]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("partial_content", [FILES[MODEL][:99], FILES[MODEL], b"wrong", b"long" * 9000], ids=len)
def test_download_recovers_from_any_partial_file(server, tmp_path, partial_content, ranges):
    server.ranges = ranges
    (tmp_path / "cache/data/models").mkdir(parents=True)
    (tmp_path / "cache/data/models/.a.mat.partial").write_bytes(partial_content)
    assert locate(MODEL).read_bytes() == FILES[MODEL]


def test_checksum_mismatch_is_rejected(server, tmp_path):
    locate(MODEL).write_bytes(b"damaged in the cache")
    assert locate(MODEL).read_bytes() == FILES[MODEL]
    locate(MODEL).unlink()
    server.files[MODEL] = b"a login page"
    with pytest.raises(InputError, match="checksum is wrong"):
        locate(MODEL)
    assert not (tmp_path / "cache/data" / MODEL).exists()


@pytest.mark.parametrize("fault", ["no network", "gone", "offline"])
def test_download_error_gives_working_manual_steps(server, monkeypatch, fault):
    if fault == "no network":
        server.shutdown()
        server.server_close()
    elif fault == "gone":
        server.files.clear()
    else:
        monkeypatch.setenv("ADAPTDET_OFFLINE", "1")
    with pytest.raises(InputError, match=r"^[^\n]*ADAPTDET_DATA[^\n]*adaptdet demo[^\n]*$") as caught:
        locate(MODEL)
    position = datasets.Path(re.search(rf"save http\S+/{MODEL} as (.+?);", str(caught.value))[1])
    position.parent.mkdir(parents=True, exist_ok=True)
    position.write_bytes(FILES[MODEL])
    assert locate(MODEL) == position


def test_unknown_data_set_is_rejected():
    with pytest.raises(InputError, match=r"no public copy of scenes/CAVIAR-shop.*adaptdet demo"):
        locate("scenes/CAVIAR-shop")


def test_source_urls_are_pinned_and_checksums_match(data):
    rows = list(csv.DictReader(SOURCES.read_text().splitlines()))
    assert all(
        re.match(r"https://raw\.githubusercontent\.com/[^/]+/[^/]+/[0-9a-f]{40}/|file:", row["url"]) for row in rows
    )
    existing_rows = [row for row in rows if (data / row["file"]).exists()]
    assert len(existing_rows) > 400
    for row in existing_rows:
        assert hashlib.sha256((data / row["file"]).read_bytes()).hexdigest() == row["sha256"]
