"""`minitp predict`, as functions."""

import os
from typing import Any

from . import _predict_model, _predict_op
from ._hardware import Hardware, load_hardware
from ._sizes import load_sizes

Machine = str | os.PathLike[str] | Hardware


def predict_op(
    op: str, shape: tuple[int, int, int], *, hardware: Machine = "h100", ranks: int = 8, chunks: int | None = None
) -> dict[str, Any]:
    """One object of `minitp predict --op --json`."""
    m, k, n = shape
    _check_counts({"M": m, "K": k, "N": n, "chunks": chunks}, ranks)
    return _predict_op.predict_op(op, (m, k, n), load_hardware(hardware), ranks, chunks)


def predict_model(
    model: str,
    *,
    batch: int,
    seq: int,
    hardware: Machine = "h100",
    ranks: int = 8,
    chunks: int | None = None,
    recompute: bool = False,
    gpus: int | None = None,
    price: float | None = None,
) -> dict[str, dict[str, Any]]:
    """What `minitp predict --model --json` gives."""
    _check_counts({"batch": batch, "seq": seq, "chunks": chunks, "gpus": gpus}, ranks)
    sizes, machine = load_sizes(os.fspath(model)), load_hardware(hardware)
    job = _predict_model.Job(sizes, machine, ranks, batch, seq, recompute, gpus)
    return _predict_model.predict_model(job, chunks, price)


def _check_counts(counts: dict[str, int | None], ranks: int) -> None:
    for name, count in (counts | {"ranks": ranks}).items():
        least = 2 if name == "ranks" else 1
        if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < least):
            raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}.")
