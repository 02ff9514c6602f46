"""Cameras on loopback."""

import base64
import socket
import struct
import threading
from contextlib import suppress

import av
import numpy as np

PASSWORD = "hunter2"
DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
    "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:picture\r\n"
)


def h264_units(images):
    """Return the H.264 NAL units of each image, at 10 frames a second."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.framerate = 10
    encoder.options = {"tune": "zerolatency", "crf": "18", "preset": "ultrafast"}
    packets = [
        bytes(packet) for image in images for packet in encoder.encode(av.VideoFrame.from_ndarray(np.asarray(image)))
    ]
    return [[unit.rstrip(b"\0") for unit in packet.split(b"\0\0\1")[1:]] for packet in packets]


class Camera(threading.Thread):
    """An RTSP server on loopback that requires a password. After each playback, it calls the next of `endings`."""

    def __init__(self, units, *endings):
        super().__init__(daemon=True)
        self.units = units
        self.endings = endings
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.listener.getsockname()[1]}/live?key={PASSWORD}"
        self.start()

    def run(self):
        with self.listener:
            for ending in self.endings:
                threading.Thread(target=self.serve, args=(self.listener.accept()[0], ending), daemon=True).start()

    def serve(self, connection, ending):
        with connection, suppress(ConnectionError):
            if self.negotiate(connection):
                self.play(connection)
                ending(connection)

    def negotiate(self, connection):
        with connection.makefile() as requests:
            while lines := list(iter(lambda: requests.readline().strip(), "")):
                method = lines[0].split()[0]
                headers = dict(line.split(": ", 1) for line in lines[1:])
                is_authorised = headers.get("Authorization") == f"Basic {base64.b64encode(b'admin:hunter2').decode()}"
                body = DESCRIPTION if method == "DESCRIBE" and is_authorised else ""
                connection.sendall(
                    f"RTSP/1.0 {'200 OK' if is_authorised else '401 Unauthorized'}\r\nCSeq: {headers['CSeq']}\r\n"
                    'WWW-Authenticate: Basic realm="test"\r\nSession: 1\r\n'
                    "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )
                if method == "PLAY" and is_authorised:
                    return True
        return False

    def play(self, connection):
        packets = [(number, unit, unit is frame[-1]) for number, frame in enumerate(self.units) for unit in frame]
        for sequence, (number, unit, is_last) in enumerate(packets):
            packet = struct.pack("!BBHII", 0x80, 96 | is_last << 7, sequence, 9000 * number, 1) + unit
            connection.sendall(struct.pack("!cBH", b"$", 0, len(packet)) + packet)


def hang_up(connection):
    connection.shutdown(socket.SHUT_WR)
    fall_silent(connection)


def fall_silent(connection):
    while connection.recv(4096):
        pass
