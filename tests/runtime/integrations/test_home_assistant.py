import json
import re
import subprocess
import sys

from web_support import CLIP, LINE, MARKUP_NAME, MODEL, ZONE, Server, read_retained_messages, run_broker, wait_until

from adaptdet_runtime.integrations.home_assistant import make_identifier

# <discovery prefix>/<component>/[<node id>/]<object id>/config, from Home Assistant's MQTT documentation
DISCOVERY_TOPIC = re.compile(r"homeassistant/(sensor|binary_sensor)/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config")


def read_sensors(port):
    """Each discovered sensor's retained state, by its name."""
    messages = read_retained_messages(port)
    configs = {topic: json.loads(payload) for topic, payload in messages.items() if topic.startswith("homeassistant/")}
    assert all(map(DISCOVERY_TOPIC.fullmatch, configs))
    assert len({config["unique_id"] for config in configs.values()}) == len(configs)
    assert all(config["availability_topic"] in messages for config in configs.values())
    return {config["name"]: messages.get(config["state_topic"]) for config in configs.values()}


def test_sensors_hold_totals_and_follow_removal(tmp_path):
    camera = {"source": str(CLIP), "model": str(MODEL), "lines": {MARKUP_NAME: LINE}, "zones": {"queue": ZONE}}
    with run_broker() as port:
        with Server(tmp_path, {"mqtt": f"mqtt://127.0.0.1:{port}", "cameras": {MARKUP_NAME: camera}}) as server:
            server.wait_for_state("finished")
            directions = [event["direction"] for event in server.read_events("cross")]
            expected = {f"{MARKUP_NAME} {direction}": str(directions.count(direction)) for direction in ("in", "out")}
            expected["Connected"] = "OFF"
            zone_sensors = {"queue occupancy": "None", "queue visits": str(len(server.read_events("enter")))}
            wait_until(lambda: read_sensors(port) == expected | zone_sensors)
            assert read_retained_messages(port)["adaptdet/status"] == "online"

            server.call_api("DELETE", "shape", camera=MARKUP_NAME, name="queue")
            wait_until(lambda: read_sensors(port) == expected)
        assert read_retained_messages(port)["adaptdet/status"] == "offline"


def test_broker_publishes_last_will_after_kill(tmp_path):
    with run_broker() as port:
        server = Server(tmp_path, {"mqtt": f"mqtt://127.0.0.1:{port}/shop"})
        command = [sys.executable, "-c", "from adaptdet_runtime.cli import main; main()"]
        with subprocess.Popen([*command, "--config", server.config_path, "--web", str(server.port)]) as process:
            try:
                wait_until(lambda: read_retained_messages(port).get("shop/status") == "online")
            finally:
                process.kill()
        wait_until(lambda: read_retained_messages(port)["shop/status"] == "offline")


def test_identifiers_differ_for_names_with_equal_slugs():
    names = [("a b", "c"), ("a", "b c"), ("A/b", "c"), ("門", "c"), ("戸", "c")]
    assert len({make_identifier(*parts) for parts in names}) == len(names)
