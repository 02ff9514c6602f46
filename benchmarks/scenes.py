"""The generic detectors against their peers on other cameras."""

from collections.abc import Iterator

from benchmarks import contenders
from benchmarks.contenders import PEERS
from benchmarks.measure import Cost, Options, print_table

SCENES = "ETH-Sunnyday", "TUD-Stadtmitte", "CAVIAR-front", "PETS09-S2L1"


def run(options: Options) -> None:
    print_table(
        "By scene, on one core",
        ("scene", "detector", "ms", "peer", "peer, ms", "times the peer"),
        _measure_rows(options),
    )


def _measure_rows(options: Options) -> Iterator[tuple]:
    for name in SCENES[:1] if options.quick else SCENES:
        frames = contenders.save_frames(contenders.open_scene(name), 1 if options.quick else 6, options)
        for kind, peer_name in PEERS.items():
            actual = contenders.time_detector(contenders.load_generic(kind), frames, options)
            peer = contenders.time_peer(kind, frames)
            reference = (1000 * peer.seconds, peer.seconds / actual.seconds) if isinstance(peer, Cost) else (peer, None)
            yield name, kind, 1000 * actual.seconds, peer_name, *reference
