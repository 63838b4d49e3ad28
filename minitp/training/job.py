"""Everything that can be checked before a rank starts: the model, the text, the output folder, memory and disk."""

import hashlib
import math
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..model.checkpoints import check_weights, files_of, is_builtin, read_config
from ..model.config import Config
from ..model.files import Files
from ..model.layout import check_rank_count
from ..model.planning import Microbatches
from ..text import read_text
from .data import Batches, Codec, check_not_json, default_text
from .folder import RunFolder
from .history import History
from .recipe import Recipe, option


@dataclass(frozen=True)
class Manner:
    """How a run is carried out. Any of it may change when the run resumes."""

    stage: str
    recompute: bool
    save_every: int
    validate_every: int
    microbatches: Microbatches = 1
    regather: bool = False
    fsdp: int = 1  # tensor-parallel replicas, which share out the batch, the parameters and AdamW's state


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    manner: Manner
    folder: RunFolder
    files: Files | None  # of the weights: the output folder's when resuming, and none for the built-in model
    batches: Batches
    history: History
    settings: dict[str, Any]  # what a resumed run has to repeat


def prepare(recipe: Recipe, manner: Manner, text_file: Path | None, out: Path, size: int, cpu_ranks: int) -> Job:
    """`cpu_ranks` of the `size` ranks will keep their shards in this machine's memory."""
    folder = RunFolder(out)
    step = folder.last_step()
    # Editors differ in whether they end the last line.
    text = default_text() if text_file is None else read_text(text_file.expanduser()).rstrip("\n") + "\n"
    settings = asdict(recipe) | {"model": _identity(recipe.model), "text": hashlib.sha256(text.encode()).hexdigest()}
    if step:
        settings = _check_same(settings, folder)
    elif text_file is not None and text_file.suffix.lower() != ".txt":
        check_not_json(text, text_file)

    files = files_of(str(out.absolute()) if step else recipe.model)
    config = read_config(files)
    if size % manner.fsdp or recipe.batch % manner.fsdp:
        raise ValueError(f"--fsdp {manner.fsdp} has to divide both the {size} ranks and --batch {recipe.batch}.")
    check_rank_count(config, size // manner.fsdp)
    batches = Batches(Codec(files, config.vocab).encode(text), recipe.batch, recipe.seq, recipe.seed)
    shapes = check_weights(files, config)
    history = folder.history(step, shapes) if step else History()
    if step < recipe.steps:
        parameters = sum(math.prod(shape) for shape in shapes.values())
        _check_memory(config, parameters, recipe, manner.recompute, cpu_ranks / size)
        _check_disk(out, parameters, copies=2 if not step and recipe.steps > manner.save_every else 1)
    if files is not None:
        files.companions()  # the checkpoints need them, and the first save is too late to find that they cannot be had
    return Job(recipe, manner, folder, files, batches, history, settings)


def _identity(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() and not is_builtin(model) else model


def _check_same(settings: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    stored = folder.settings()
    if settings["model"] == _identity(str(folder.path)):  # for when the first model has moved, or is gone
        settings = settings | {"model": stored.get("model")}
    differences = [
        "another --text" if name == "text" else f"{option(name)} {stored.get(name)} (not {value})"
        for name, value in settings.items()
        if stored.get(name) != value
    ]
    if differences:
        raise ValueError(
            f"{folder.path} holds a run with {', '.join(differences)}. "
            f"Repeat its options to resume it, or choose another --out. {folder.fresh_start()}"
        )
    return settings


def _check_memory(config: Config, parameters: int, recipe: Recipe, recompute: bool, share: float) -> None:
    """A low estimate, so that it refuses only what is hopeless. The system would kill that with no explanation."""
    block = 4 * config.dim + 3 * config.hidden
    per_token = (config.layers * config.dim + block if recompute else config.layers * block) + 2 * config.vocab
    state, activations = 12 * parameters * share, 4 * recipe.batch * recipe.seq * per_token * share
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if state + activations > memory:
        raise ValueError(
            f"this needs at least {state / 1e9:.1f} GB for the weights and AdamW, and {activations / 1e9:.1f} GB for "
            f"activations, but the machine has {memory / 1e9:.1f} GB. A lower --batch or --seq, or --recompute, "
            "shrinks the activations."
        )


def _check_disk(out: Path, parameters: int, copies: int) -> None:
    needed = 12 * parameters * copies
    free = shutil.disk_usage(next(path for path in (out, *out.absolute().parents) if path.exists())).free
    if needed > free:
        raise OSError(
            f"the disk of {out} has {free / 1e6:,.0f} MB free, but the checkpoints need {needed / 1e6:,.0f} MB: "
            "an old one is kept until the next is complete."
        )
