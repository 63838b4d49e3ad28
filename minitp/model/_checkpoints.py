"""Load and save models in the Hugging Face layout. A rank reads only its own slices."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from ..ranks import Group
from ..ranks._devices import half_dtype, say
from ..stages import Stage, _resolve
from ..stages._ops import DTYPES
from . import _builtin
from ._config import Config, parse_config
from ._files import WEIGHTS, Files, read_json
from ._llama import Llama
from ._unsplit import Shard, shards

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_COMPANIONS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
_STORED_DTYPES = dict(zip(("F64", "F32", "BF16", "F16"), DTYPES, strict=True))


def load_model(
    folder_or_hub_id: str | os.PathLike[str],
    group: Group,
    stage: str | Stage = "async",
    dtype: torch.dtype | None = None,
) -> Llama:
    """This rank's shards of a Llama: from a folder, from the Hugging Face hub, or the small seeded "builtin".

    `stage` is one of `minitp.STAGES`, or a `Stage` of your own. `dtype` defaults to config.json's, and failing that
    to the weights' own; on a GPU without bfloat16, such as a T4, float16 takes its place.
    """
    if not isinstance(group, Group):
        raise TypeError(f"expected a minitp Group, not {group!r}. minitp.init() makes one, also for a single process.")
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be torch.float64, float32, bfloat16 or float16, not {dtype!r}.")
    stage = _resolve(stage, group)

    if _is_builtin(folder_or_hub_id):
        model = Llama(parse_config(dict(_builtin.CONFIG)), stage)
        slices = ((shard, _builtin.whole_tensor(shard.name, shard.whole_shape)[shard.index]) for shard in shards(model))
        return _fill(model, slices, dtype or torch.float32)

    files = Files(folder_or_hub_id)
    config = parse_config(read_json(files.find("config.json")))
    model = Llama(config, stage)  # before any weights are fetched: this refuses too many ranks
    with ExitStack() as open_files:
        stored = _open_tensors(files, open_files)
        if config.tied and _HEAD in stored:
            stored.setdefault(_EMBEDDING, stored[_HEAD])  # a writer may keep either of the two names
        _check_tensors(stored, model, config, files.name)
        model._files = files
        dtype = dtype or _native(config.dtype or _STORED_DTYPES[stored[_EMBEDDING].get_dtype()], group)
        return _fill(model, ((shard, _read(stored[shard.name], shard)) for shard in shards(model)), dtype)


def load_tokenizer(folder_or_hub_id: str | os.PathLike[str]) -> Tokenizer:
    """The checkpoint's tokenizer.json. Like `load_model`, it needs no network once the file is cached."""
    if _is_builtin(folder_or_hub_id):
        raise ValueError("the built-in model has no tokenizer: its tokens are bytes, as in list(text.encode()).")
    path = Files(folder_or_hub_id).find("tokenizer.json")
    text = json.dumps(read_json(path))
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer: {error}.") from None


def save_model(model: Llama, folder: str | os.PathLike[str]) -> None:
    """Write the unsplit model as config.json and model.safetensors. Every rank calls it, and rank 0 writes.

    Files of those names are replaced only once both new ones are complete. The source's tokenizer goes along.
    """
    if not isinstance(model, Llama):
        raise TypeError(f"expected a model from minitp.load_model, not a {type(model).__name__}.")
    group, tensors = model._stage.group, {}
    for shard in shards(model):
        whole = shard.whole(shard.parameter)
        if group.rank == 0:
            tensors[shard.name] = whole.cpu().contiguous()
    failure = None
    if group.rank == 0:
        try:
            _write(Path(folder).expanduser(), tensors, model._config, model._files)
        except (OSError, SafetensorError) as error:
            failure = error
    if any(group._agree("the end of save_model", vote=int(failure is not None))):
        raise OSError(f"rank 0 could not save the model to {os.fspath(folder)}.") from failure


def _is_builtin(source: str | os.PathLike[str]) -> bool:
    return source == _builtin.NAME and not Path(_builtin.NAME, "config.json").exists()


def _write(folder: Path, tensors: dict[str, Tensor], config: Config, source: Files | None) -> None:
    settings = {key: value for key, value in config.source.items() if key != "torch_dtype"}
    settings["dtype"] = str(tensors[_EMBEDDING].dtype).removeprefix("torch.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as draft:
        save_file(tensors, Path(draft, WEIGHTS), metadata={"format": "pt"})
        Path(draft, "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        companions = (
            [path for path in source.at_hand(_COMPANIONS) if not (folder / path.name).exists()] if source else []
        )
        for path in companions:
            shutil.copyfile(path, Path(draft, path.name))
        for name in (WEIGHTS, "config.json", *(path.name for path in companions)):
            Path(draft, name).replace(folder / name)


def _native(dtype: torch.dtype, group: Group) -> torch.dtype:
    if dtype != torch.bfloat16 or half_dtype(group) == dtype:
        return dtype
    if group.rank == 0:
        say(
            "loading this bfloat16 checkpoint as float16, because the GPU only emulates bfloat16. `dtype` overrides it."
        )
    return torch.float16


def _fill(model: Llama, slices: Iterator[tuple[Shard, Tensor]], dtype: torch.dtype) -> Llama:
    for shard, values in slices:
        # A copy, because a view would keep the whole tensor, or the whole file, in memory.
        own = torch.empty(values.shape, dtype=dtype, device=shard.group.device).copy_(values)
        path, _, kind = shard.name.rpartition(".")
        setattr(model.get_submodule(path), kind, torch.nn.Parameter(own))
    model._tie()
    return model


def _read(stored: Any, shard: Shard) -> Tensor:
    return stored[shard.index] if shard.parameter.numel() else torch.empty(shard.parameter.shape)


def _open_tensors(files: Files, open_files: ExitStack) -> dict[str, Any]:
    """Each tensor's handle, from which slices can be read. Only the files' headers are read here."""
    stored: dict[str, Any] = {}
    for path in files.weight_files():
        try:
            file = open_files.enter_context(safe_open(path, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete: {error}.") from None
        names = file.keys()
        if repeated := [name for name in names if name in stored]:
            raise ValueError(f"{path} holds {_some(repeated)}, and so does an earlier file: one of them is stale.")
        stored |= {name: file.get_slice(name) for name in names}
    return stored


def _check_tensors(stored: dict[str, Any], model: Llama, config: Config, source: str) -> None:
    wanted = {shard.name: shard for shard in shards(model, repeat_tied=_HEAD in stored)}
    # Old checkpoints hold RoPE's frequencies, which follow from config.json.
    unexplained = [name for name in stored if name not in wanted and not name.endswith("rotary_emb.inv_freq")]
    missing = [name for name in wanted if name not in stored]
    problems = [f"lacks {_some(missing)}"] if missing else []
    if unexplained:
        problems.append(f"holds {_some(unexplained)}, which its config.json does not explain")
    if problems:
        raise ValueError(f"{source} {', and '.join(problems)}.")

    for name, shard in wanted.items():
        shape, dtype = stored[name].get_shape(), stored[name].get_dtype()
        if shape != shard.whole_shape:
            raise ValueError(f"{name} in {source} has shape {shape}, but config.json implies {shard.whole_shape}.")
        if dtype not in _STORED_DTYPES:
            raise ValueError(f"{name} in {source} is stored as {dtype}, which is none of {', '.join(_STORED_DTYPES)}.")
    if config.tied and _HEAD in stored:
        head, embedding = (_read(stored[name], wanted[name]) for name in (_HEAD, _EMBEDDING))
        if not torch.equal(head, embedding):
            raise ValueError(f"{source} sets tie_word_embeddings, but its {_HEAD} differs from its embedding.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
