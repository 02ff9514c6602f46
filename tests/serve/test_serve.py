import pytest

from adaptdet.cli import main
from adaptdet.serve import demo
from adaptdet_runtime.service.supervisor import Service


@pytest.fixture
def started_settings(monkeypatch):
    """The settings of each service that is started. It returns at once instead of counting."""
    settings = []
    monkeypatch.setattr(Service, "run", lambda service: settings.append(service.settings))
    return settings


def test_new_directory_gets_config_and_database(started_settings, tmp_path):
    main(["serve", str(tmp_path / "shop"), "--web", "0"])
    (settings,) = started_settings
    assert settings.config == tmp_path / "shop" / "cameras.yaml"
    assert settings.database.parent == tmp_path / "shop"
    assert settings.database.exists()


def test_existing_config_keeps_its_address_and_gets_database(started_settings, tmp_path):
    (tmp_path / "cameras.yaml").write_text("web: localhost:0\n")
    main(["serve", str(tmp_path)])
    assert started_settings[0].web == "localhost:0"
    assert (tmp_path / "counts.db").exists()
    assert (tmp_path / "cameras.yaml").read_text() == "web: localhost:0\n"


def test_demo_has_looping_camera_in_temporary_directory(started_settings, monkeypatch):
    monkeypatch.setattr(demo, "VIDEO_SECONDS", 0.3)
    main(["serve", "--demo", "--web", "0"])
    (camera,) = started_settings[0].cameras
    assert camera.loop
    assert len(camera.shapes) == 2
    assert not started_settings[0].config.exists()


def test_demo_refuses_directory_with_real_config(tmp_path, capsys):
    (tmp_path / "cameras.yaml").write_text("cameras:\n")
    with pytest.raises(SystemExit):
        main(["serve", str(tmp_path), "--demo"])
    assert "already exists" in capsys.readouterr().err
