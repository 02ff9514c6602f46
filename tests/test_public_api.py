"""docs/api.md states the public API. It must exist, and the manual, notebooks and examples must use nothing else."""

import json
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
API_ROWS = re.findall(r"^\| `([\w.]+)` \| (.*) \|$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M)
PUBLIC_NAMES = {module: re.findall(r"`(\w+)`", names) for module, names in API_ROWS}


def read_example_code():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").glob("*.py")]
    texts = [path.read_text(encoding="utf-8") for path in pages]
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        texts += ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"]]
    return "\n".join(texts)


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_public_names_exist(module_name):
    module = import_module(module_name)
    assert [name for name in PUBLIC_NAMES[module_name] if not hasattr(module, name)] == []


def test_examples_import_only_public_names():
    imports = re.findall(r"^from (adaptdet[\w.]*) import ([\w, ]+)", read_example_code(), re.M)
    imported = {f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}
    public = {f"{module}.{name}" for module, names in PUBLIC_NAMES.items() for name in names}
    assert len(imported) > 20
    assert imported - public - PUBLIC_NAMES.keys() == set()
