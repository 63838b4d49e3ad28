import json
from dataclasses import replace
from unittest import mock

import pytest

from minitp.training.history import History
from minitp.training.job import Manner, prepare
from minitp.training.loop import run_training
from minitp.training.recipe import Recipe

OPTIONS = {"steps": 6, "batch": 3, "seq": 11, "lr": 0.01, "warmup": 2, "weight_decay": 0.3, "clip": 0.5, "seed": 5}
MANNER = Manner("async", recompute=False, save_every=3, validate_every=2)


def job(model, out, text=None, manner=MANNER, **options):
    return prepare(Recipe(str(model), **OPTIONS | options), manner, text, out, size=1, cpu_ranks=1)


def train(group, model, out, text=None, **manner):
    with mock.patch.object(History, "plot", lambda _, path, title: path.touch()):  # most of a tiny run's time
        return run_training(group, job(model, out, text, replace(MANNER, **manner)))


def arguments(model, out, **options):
    """The same run as `train`'s, for the command."""
    given = OPTIONS | {"model": model, "out": out, "save_every": 3, "validate_every": 2, "device": "cpu"} | options
    return ["train", *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())]


def assert_same_losses(found, expected, tolerance=1e-4):
    assert found["losses"] == pytest.approx(expected["losses"], rel=tolerance, abs=0)
    assert found["validation"] == [pytest.approx(each, rel=tolerance, abs=0) for each in expected["validation"]]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
