import json
import re

import pytest

from adaptdet import config
from adaptdet.pipeline import adaptation
from benchmarks import reproduce


def test_every_case_composes(monkeypatch):
    monkeypatch.setattr(config, "locate", lambda name, *_: f"data/{name}")
    for overrides in reproduce.CASES.values():
        assert config.compose_run(overrides.split()).scene.labels


def test_reproduce_runs_case_resumes_and_prints_seed_range(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(adaptation, "write_report", lambda *_: None)
    settings = ["scene=demo", "scene.frames='1:6'", "weights=null", "min_height=90", "score_rounds=true"]
    arguments = ["structural/tud", "--work", str(tmp_path), "--seeds", "1", "--set", *settings]
    reproduce.main(arguments)
    metrics_path = tmp_path / "structural/tud/seed0/metrics.json"
    metrics = json.loads(metrics_path.read_text())
    for seed, miss_rate in enumerate([10, 20, 60]):
        metrics["results"]["adapted"]["miss_rate"] = miss_rate
        metrics["results"]["tracks"] |= {"miss_rate": 5, "average_precision": 95}
        directory = metrics_path.parent.with_name(f"seed{seed}")
        directory.mkdir(exist_ok=True)
        (directory / metrics_path.name).write_text(json.dumps(metrics))
    capsys.readouterr()

    reproduce.main(arguments)
    assert "| adapted | 10.0 |" in capsys.readouterr().out
    reproduce.main(["--work", str(tmp_path), "--finished"])
    output = capsys.readouterr().out
    assert "| adapted | 30.0 (10.0–60.0) |" in output
    assert "3 seeds: miss rate by outer loop" in output
    assert re.search(r"^\| adapted \| 30.0 .* \| 5.0 \| 95.0 \|$", output, re.M)
    assert "\n| tracks |" not in output
    with pytest.raises(SystemExit):
        reproduce.main(["structure"])
