import nbclient
import nbformat
import pytest

from tests.support import ROOT, create_extended_param

NOTEBOOKS = [
    *sorted(ROOT.glob("notebooks/workshop/*.ipynb")),
    *(ROOT / f"notebooks/{name}.ipynb" for name in ("quickstart", "dashboard")),
]
WAIT_FOR_WIDGETS_CODE = """
import gc, workbench
for widget in [value for value in gc.get_objects() if type(value) is workbench.Workbench]:
    widget.wait()
    assert widget.results, widget.worker.message.value
"""


@pytest.mark.hub
@pytest.mark.parametrize(
    "path",
    [create_extended_param(path) if path.parent.name == "workshop" else path for path in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_notebook_executes_with_a_solution_for_every_exercise(path, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(WAIT_FOR_WIDGETS_CODE))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    solutions = [cell for cell in notebook.cells if "solution" in cell.metadata.get("tags", ())]
    assert len(solutions) == sum(cell.source.startswith("### Exercise") for cell in notebook.cells)
    assert all(cell.outputs for cell in solutions)
    assert any(cell.get("outputs") for cell in notebook.cells)
