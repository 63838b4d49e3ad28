"""The form of a lesson, and the helpers that lessons lean on. nbval checks what they print."""

import base64
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import minitp
from minitp import course
from minitp.course.grader.material import solution
from minitp.course.setup import _size_for
from minitp.stages.megatron import Megatron

ROOT = Path(__file__).parents[2]
TOUR, *LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def cells(path, kind):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


def figures(path):
    outputs = [output for cell in cells(path, "code") for output in cell.outputs]
    return [output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.name)
def test_the_form_of_a_lesson(path):
    prose, code = "\n".join(cell.source for cell in cells(path, "markdown")), cells(path, "code")
    assert len(figures(path)) >= 2
    assert max(len(cell.source.splitlines()) for cell in code) < 25
    assert all(part in prose for part in ("**Predict", "## Try it", "## Sources"))
    assert code[0].outputs[0].text.startswith("hardware: 2 ")
    assert not [cell for cell in code if cell.metadata.get("tags") or "NBVAL" in cell.source]  # nothing goes uncompared


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), TOUR, *LESSONS], ids=lambda path: path.name
)
def test_links_lead_somewhere(path):
    text = path.read_text("utf-8") if path.suffix == ".md" else "".join(c.source for c in cells(path, "markdown"))
    assert [link for link in re.findall(r"\]\((?!http)([\w./]+)\)", text) if not (path.parent / link).exists()] == []


def test_the_readme_lists_every_lesson_and_shows_the_tours_picture():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert len(LESSONS) == 12
    for path in LESSONS:
        question = cells(path, "markdown")[0].source.splitlines()[0].partition(". ")[2]
        assert f"[{question}](notebooks/{path.name})" in readme
    assert (ROOT / "docs" / "stages.png").read_bytes() == base64.b64decode(figures(TOUR)[0])


def test_under_nbval_a_lesson_grades_fresh_exercises_and_not_the_learners(tmp_path, monkeypatch, capsys):
    (tmp_path / "exercises").mkdir()
    (tmp_path / "exercises" / "01a_memory_per_rank.py").write_text(solution("01a_memory_per_rank.py"))
    monkeypatch.chdir(tmp_path)
    for name in ("MINITP_EXERCISES", "MINITP_DEVICE", "MINITP_RANKS"):
        monkeypatch.setenv(name, str(tmp_path))
    settings = runpy.run_path(str(ROOT / "conftest.py"))
    settings["pytest_runtest_setup"](SimpleNamespace(path=LESSONS[0]))
    with settings["_fresh_course"]():
        course.grade(1)
    assert capsys.readouterr().out.count(": not started, ") == 2


def test_check_stage_refuses_a_stage_whose_loss_alone_is_right(pool):
    class NoF(Megatron):
        def column(self, x, weights):
            return [x @ weight for weight in weights]

    with pytest.raises(minitp.RankError, match=r"(?s)not close.*embed_tokens"):
        course.check_stage(pool(2), NoF)


@pytest.mark.parametrize(("gib", "tokens"), [(80, 32768), (14.6, 32768), (11.7, 16384), (5.8, 8192), (2, 4096)])
def test_gpus_get_sizes_that_fit_the_smallest_of_them(stand_in, gib, tokens):
    def run(group, driver):
        gpu = SimpleNamespace(major=7, total_memory=int(2**30 * (gib if group.rank else 80)))
        with mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu):
            return _size_for(group)

    assert stand_in(2, run) == [course.Size(tokens, 2048, torch.float16)] * 2
    assert stand_in(2, run, uuid="one for both")[0].tokens == 4096


@pytest.mark.parametrize("ranks", [0, 3, True, "many"])
def test_a_rank_count_that_the_lessons_shapes_do_not_divide_by_is_refused(ranks):
    with pytest.raises(ValueError, match="the lessons run on 2, 4 or 8 ranks"):
        course.start(ranks=ranks)


def test_the_setting_chooses_the_device(monkeypatch):
    monkeypatch.setenv("MINITP_DEVICE", "tpu")
    with pytest.raises(ValueError, match="device must be 'auto', 'cpu' or 'cuda', not 'tpu'"):
        course.start()


def test_each_slider_redraws_the_timeline():
    *sliders, picture = course.explore().children
    pictures = {bytes(picture.value)}
    for slider, value in zip(sliders, (4, 3, 50), strict=True):
        slider.value = value
        pictures.add(bytes(picture.value))
    assert len(pictures) == 4


def test_without_a_network_the_last_lesson_takes_the_built_in_model(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=cells(LESSONS[-1], "code")[:3])
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    NotebookClient(notebook, timeout=300).execute(env=offline, cwd=str(tmp_path))
    assert notebook.cells[1].outputs[0].text.startswith("builtin, on ")
    assert notebook.cells[2].outputs[0].text.startswith("The losses agree.")
