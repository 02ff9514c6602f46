from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

TESTS = Path(__file__).parent
NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))
STARTUP_CODE = f"""
%reset -f
import sys, pytest
sys.path.append({str(TESTS)!r})
import support
support.shrink_methods(pytest.MonkeyPatch())
%reset -f
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all the notebooks, since most of a notebook's time goes on imports. Each starts with no names."""
    manager = KernelManager()
    manager.start_kernel(cwd=tmp_path_factory.mktemp("notebooks"))
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_renders_every_result(path, kernel):
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(STARTUP_CODE))
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    rendered_outputs = [output.data for output in outputs if output.output_type == "execute_result"]
    assert rendered_outputs and all(
        "image/png" in data or "<img" in data.get("text/html", "") for data in rendered_outputs
    )
