"""That nbval's check of the notebooks has teeth. `make test` runs the check itself."""

import os
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import python

ROOT = Path(__file__).parents[1]
TOUR = ROOT / "notebooks" / "00_tour.ipynb"


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def nbval(folder, notebooks):
    """Plain `pytest --nbval`, with the project's settings, on {name: cells}."""
    shutil.copy(ROOT / "conftest.py", folder)
    (folder / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks" / "nbval.cfg", folder / "notebooks")
    for name, cells in notebooks.items():
        nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "notebooks" / f"{name}.ipynb")
    return python("-m", "pytest", "--nbval", "notebooks", "-q", "-rf", cwd=folder)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks_are_stored_fully_run_and_clean(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))  # or nbval compares nothing
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert not re.search(r"/(home|Users|root|tmp|work)/", "".join(output.get("text", "") for output in outputs))


def test_nbval_fails_on_a_changed_byte_count_and_not_on_a_changed_time(tmp_path):
    cells = code_cells(TOUR)
    last = next(i for i, cell in enumerate(cells) if "summary_table(traces)" in cell.source)
    counted = next(i for i, cell in enumerate(cells) if "traffic.bytes" in cell.source)

    def rewrite(cell, pattern, replacement):
        cell.outputs[0].text, changes = re.subn(pattern, replacement, cell.outputs[0].text, count=1)
        assert changes == 1

    # The tour's own run shows that these cells pass as stored. Here the table appears twice, once with each change.
    again = [nbformat.v4.new_code_cell("print(summary_table(traces))", execution_count=99) for _ in range(2)]
    for cell in again:
        cell.outputs = [nbformat.v4.new_output("stream", name="stdout", text=cells[last].outputs[0].text)]
    rewrite(cells[counted], "1,311,744 bytes", "1,311,745 bytes")
    rewrite(again[0], r" ~[\d.]+ ms", "~98765.4 ms")
    rewrite(again[1], "20,987,904", "20,987,905")

    done = nbval(tmp_path, {"changed": cells[: last + 1] + again})
    assert re.findall(r"FAILED .*::Cell (\d+)", done.stdout) == [str(counted), str(last + 2)], done.stdout


def test_prints_with_random_delays_pass_five_times(tmp_path):
    launch = 'import os, random, time, minitp\nranks = minitp.launch(2, device="cpu")'
    chatter = """
def chatter(group):
    for line in range(3):
        time.sleep(random.random() / 4)
        print(group.rank, line)
    print(f"~{random.random() * 20:.2f} ms")
_ = ranks.run(chatter)"""
    expected = "0 0\n0 1\n0 2\n~1.00 ms\n1 0\n1 1\n1 2\n~1.00 ms\n"
    cells = [nbformat.v4.new_code_cell(launch, execution_count=1)]
    for count in range(2, 7):
        output = nbformat.v4.new_output("stream", name="stdout", text=expected)
        cells.append(nbformat.v4.new_code_cell(chatter, execution_count=count, outputs=[output]))
    done = nbval(tmp_path, {"chatter": cells})
    assert "6 passed" in done.stdout, done.stdout


def test_without_the_model_the_tour_says_so_in_a_line(tmp_path):
    first, *_, last = code_cells(TOUR)
    notebook = nbformat.v4.new_notebook(cells=[first, last])
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    NotebookClient(notebook, timeout=300).execute(env=offline, cwd=str(tmp_path))
    (output,) = notebook.cells[-1].outputs
    assert re.fullmatch(r"Skipped: .* needs a network once\.\n", output.text)
