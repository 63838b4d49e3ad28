"""Whatever stops a run, its folder keeps a checkpoint, and the resumed run's losses are the uninterrupted run's."""

import json
import os
import resource
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from minitp.training import loop
from minitp.training.folder import RunFolder
from minitp.training.running import _attempt
from tests.helpers import python
from tests.model.common import their_model
from tests.training.common import MANNER, arguments, assert_same_losses, contents, edit_json, job, train

KILLED_BEFORE_THE_LAST_RENAME = """
import os, pathlib, signal
from minitp import cli

def replace(source, target):
    if target.name == "model.safetensors" and target.exists():
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace(source, target)

pathlib.Path.replace = replace
cli.main()
"""


@pytest.fixture(scope="module")
def killed(tiny, tmp_path_factory):
    """A folder whose process was killed while it saved step 6 over step 3."""
    out, one_thread = tmp_path_factory.mktemp("killed"), os.environ | {"OMP_NUM_THREADS": "1"}
    done = python("-c", KILLED_BEFORE_THE_LAST_RENAME, *arguments(tiny, out, ranks=1), env=one_thread)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return out


@pytest.fixture
def out(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "a run 实验")


@pytest.mark.parametrize(("size", "stage"), [(2, "naive"), (3, "async")])
def test_a_killed_run_resumes_on_another_rank_count_and_stage(pool, tiny, unsplit, finished, out, size, stage):
    assert their_model(out).config.model_type == "qwen3"
    report = pool(size).run(train, tiny, out, stage=stage)[0]
    assert report["resumed_after"] == 3
    assert_same_losses(report, unsplit)
    assert contents(out).keys() == contents(finished).keys()


def test_a_run_resumes_exactly_from_every_moment_of_a_save(alone, tiny, unsplit, finished, tmp_path):
    """A copy of the folder, taken before each change to it, is what a kill at that moment would leave."""
    out, moments = tmp_path / "run", []

    def copying_first(real):
        def call(*args, **options):
            moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
            return real(*args, **options)

        return call

    with mock.patch.multiple(Path, **{name: copying_first(getattr(Path, name)) for name in ("replace", "unlink")}):
        train(alone, tiny, out)
    starts = []
    for folder in moments:
        report = train(alone, tiny, folder)
        assert_same_losses(report, unsplit, tolerance=0)
        assert contents(folder).keys() == contents(finished).keys()
        starts.append(report["resumed_after"])
    assert starts == sorted(starts)
    assert set(starts) == {0, 3, 6}


def test_format_1_still_resumes(alone, tmp_path):
    """The stored run stopped after step 3. uninterrupted.json has the report of its twin, which did not."""
    out = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    report = train(alone, out, out)
    assert report["resumed_after"] == 3
    assert_same_losses(report, json.loads((out / "uninterrupted.json").read_text()))


def test_a_full_disk_stops_every_rank_and_keeps_the_checkpoint(pool, tiny, unsplit, out):
    def run(group):
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))  # writes fail part of the way, as on a full disk
        try:
            with mock.patch("sys.stderr"):  # which is a file too
                return str(_attempt(group, partial(train, stage="megatron"), tiny, out))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    before = contents(out)
    for message in pool(2).run(run):
        assert all(words in message for words in ("could not save step 6", "too large", "step 3 is intact"))
    assert contents(out).items() <= before.items()
    assert_same_losses(pool(2).run(train, tiny, out)[0], unsplit)


def test_too_little_disk_is_refused_before_training(command, tiny, tmp_path):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=200_000)):  # for one checkpoint, but not two
        assert "MB free" in command(*arguments(tiny, tmp_path / "run", ranks=1))[0]
        job(tiny, tmp_path / "run", manner=replace(MANNER, save_every=6))
    assert not (tmp_path / "run").exists()


def test_ruined_weights_do_not_replace_a_checkpoint(command, tiny, out):
    def step(model, optimiser, job, number, replicas, real=loop._step):
        loss = real(model, optimiser, job, number, replicas)
        if number == 6:
            model.lm_head.weight.data[0, 0] = float("nan")
        return loss

    weights = (out / "model.safetensors").read_bytes()
    with mock.patch.object(loop, "_step", step):
        assert "the loss is nan at step 6" in command(*arguments(tiny, out, ranks=1))[0]
    assert (out / "model.safetensors").read_bytes() == weights


def test_a_second_run_on_a_folder_is_refused(command, alone, tiny, out):
    slow_to_start = job(tiny, out)
    with RunFolder(out).claim(3):
        before = contents(out)
        assert "another run is using" in command(*arguments(tiny, out))[0]
        with pytest.raises(ValueError, match="another run is using"):
            loop.run_training(alone, slow_to_start)
        assert contents(out) == before
    train(alone, tiny, out)
    with pytest.raises(ValueError, match="another run wrote to"):
        loop.run_training(alone, slow_to_start)


STATE = "training-state/3.safetensors"


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (None, {"lr": 0.02, "seed": 6}, "holds a run with --lr 0.01 (not 0.02), --seed 5 (not 6)"),
        (None, {"steps": 7}, "a run 实验' with another --out"),  # quoted, so that it can be pasted
        (None, {"text": __file__}, "another --text"),
        (None, {"model": "builtin"}, "(not builtin)"),
        (lambda out: (out / "training.json").unlink(), {}, "holds config.json, and no run of minitp train"),
        (lambda out: (out / "training.json").write_text("{}"), {}, "training.json was not written by minitp"),
        (lambda out: edit_json(out / "training.json", minitp_training_format=2), {}, "has format 2"),
        (lambda out: (out / STATE).unlink(), {}, "3.safetensors is missing"),
        (lambda out: os.truncate(out / STATE, 9000), {}, "3.safetensors is damaged or incomplete"),
        (lambda out: (out / "training-state/6.safetensors").replace(out / STATE), {}, "does not belong"),
        (lambda out: os.truncate(out / "model.safetensors", 0), {}, "model.safetensors is damaged or incomplete"),
        (lambda out: save_file(load_file(out / STATE), out / "model.safetensors"), {}, "not written by minitp"),
        (lambda out: [path.unlink() for path in out.glob("**/model.safetensors")], {}, "has lost its model"),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_left_as_it_is(command, tiny, out, damage, options, message):
    if damage:
        damage(out)
    before = contents(out)
    assert message in command(*arguments(**{"model": tiny, "out": out} | options))[0]
    assert contents(out) == before
