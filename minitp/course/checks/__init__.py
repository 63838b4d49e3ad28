"""The exercises' checks and hints, in a file for each lesson."""

import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import PurePath

from ..grader.exercise import Exercise

ALL: tuple[Exercise, ...] = tuple(
    exercise for lesson in range(1, 13) for exercise in import_module(f".lesson_{lesson:02}", __name__).EXERCISES
)


def choose(names: Sequence[str | int]) -> list[Exercise]:
    """In the course's order. A name is a lesson, 4; an exercise, 4a; or an exercise's file, whole or in part."""
    chosen = {exercise for name in names for exercise in _named(name)}
    return [exercise for exercise in ALL if exercise in chosen or not names]


def _named(name: str | int) -> list[Exercise]:
    word = re.sub(r"\.(py|cu)$", "", PurePath(str(name)).name.lower()).lstrip("0")
    found = [e for e in ALL if word in (str(e.lesson), e.short, e.name.lstrip("0"), e.name[4:])]
    if not found:
        raise ValueError(
            f"there is no exercise {name!r}. Give a lesson from 1 to 12, or one of "
            f"{', '.join(exercise.short for exercise in ALL)}."
        )
    return found
