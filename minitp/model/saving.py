"""Save a model in the Hugging Face layout. Files are drafted out of sight, and renamed into place once complete."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..shards.tensor import whole
from . import companions
from .checkpoints import check_weights
from .files import CONFIG, WEIGHTS
from .llama import Llama
from .unsplit import is_first_replica, named_parameters, over_replicas

DRAFT = ".saving-"


def save_model(model: Llama, folder: str | os.PathLike[str]) -> None:
    """Write the unsplit model as config.json and model.safetensors. Every rank calls it, and rank 0 writes.

    Files of those names are replaced only once both new ones are complete. The source's tokenizer goes along:
    if the hub cannot supply it, the weights are saved all the same, and a notice names the missing files.
    """
    if not isinstance(model, Llama):
        raise TypeError(f"expected a model from minitp.load_model, not a {type(model).__name__}.")
    if missing := sorted(check_weights(None, model.config).keys() - dict(named_parameters(model)).keys()):
        raise ValueError(
            f"the model no longer has {missing[0]}, so it would not load. Merge an adapter first, as PEFT's "
            "merge_and_unload does, or save minitp.full_state_dict(model)."
        )
    group, target = model.stage.group, Path(folder).expanduser()
    weights, failure = collect(model, lambda parameter: parameter), None
    if group.rank == 0 and is_first_replica(model):
        try:
            with drafting(target) as draft:
                publish(draft, target, draft_model(draft, target, model, weights))
        except OSError as error:
            failure = error
    if any(group.control.agree("the end of save_model", vote=over_replicas(model, failure is not None))):
        cause = "." if failure is None else f": {failure}"
        raise OSError(f"rank 0 could not save the model to {os.fspath(folder)}{cause}") from failure


def collect(model: Llama, pick: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """One tensor for each parameter, split as that is -> all of them whole, in rank 0's CPU memory."""
    tensors, is_ours = {}, model.stage.group.rank == 0 and is_first_replica(model)
    for name, parameter in named_parameters(model):
        gathered = whole(pick(parameter).detach())
        if is_ours:
            tensors[name] = gathered.cpu().contiguous()
    return tensors


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, and so on the same disk, where a rename is atomic."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder) as draft:
        yield Path(draft)


def draft_model(draft: Path, folder: Path, model: Llama, weights: dict[str, Tensor], **notes: str) -> list[str]:
    """Write the files that `folder` needs into `draft`. Returns the names to publish, with the weights last."""
    settings = {key: value for key, value in model.config.source.items() if key != "torch_dtype"}
    settings["dtype"] = str(model.lm_head.weight.dtype).removeprefix("torch.")
    ours = companions.contents(model._files)
    new, stale = companions.changes(folder, ours, settings)
    write_tensors(draft / WEIGHTS, weights, format="pt", **notes, **{companions.NOTE: companions.note(ours)})
    (draft / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    for name in new:
        (draft / name).write_bytes(ours[name])
    return [*new, *stale, CONFIG, WEIGHTS]


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    path.touch()
    usual = path.stat().st_mode  # safetensors would make the file readable by its owner alone
    try:
        save_file(tensors, path, metadata=notes or None)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    with suppress(OSError):  # not every file system has modes
        path.chmod(usual)


def publish(draft: Path, folder: Path, names: Iterable[str]) -> None:
    """Move drafted files into place, in this order. Even a power cut leaves each one either old or complete.

    A name that has no draft is removed.
    """
    moves = [(draft / Path(name).name, folder / name) for name in names]
    for source in (source for source, _ in moves if source.exists()):
        _flush(source)
    for source, target in moves:
        if not source.exists():
            target.unlink()
            continue
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
        with suppress(OSError):  # not every file system can flush a folder
            _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
