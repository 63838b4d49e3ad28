"""The settings that decide a run's losses. The stage and the rank count are not among them."""

import math
from dataclasses import dataclass

MOST_TOKENS = 2**20  # in a batch, or generated
_RANGES = {
    "steps": (1, 10**7),
    "batch": (1, MOST_TOKENS),
    "seq": (1, MOST_TOKENS),
    "lr": (1e-12, 1),
    "weight_decay": (0, 1),
    "clip": (0, 10**6),
    "seed": (0, 2**32 - 1),
}
_LAST_RATE = 0.1  # as a share of the peak


@dataclass(frozen=True)
class Recipe:
    """Each field is the option of the same name. A checkpoint stores them all."""

    model: str
    steps: int
    batch: int
    seq: int
    lr: float
    warmup: int
    weight_decay: float
    clip: float
    seed: int

    def __post_init__(self) -> None:
        for name, (least, most) in (_RANGES | {"warmup": (0, self.steps)}).items():
            check_range(name, getattr(self, name), least, most)
        if self.batch * self.seq > MOST_TOKENS:
            raise ValueError(f"--batch times --seq is {self.batch * self.seq:,}, and the limit is {MOST_TOKENS:,}.")

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 1: a straight line up, then half a cosine down."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        cosine = (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2
        return self.lr * (_LAST_RATE + (1 - _LAST_RATE) * cosine)


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{option(name)} must be from {least:,} to {most:,}, not {value}.")


def option(name: str) -> str:
    return "--" + name.replace("_", "-")
