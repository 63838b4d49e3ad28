"""Load models in the Hugging Face layout. A rank reads only its own slices."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor

from ..ranks import Group
from ..ranks.devices import half_dtype, say
from ..shards import Shard
from ..shards.tensor import cut_like
from ..stages import Stage, resolve_stage
from ..stages.async_tp import Async
from ..stages.fused import FusedStage
from ..stages.megatron import Megatron
from ..stages.ops import DTYPES
from . import builtin
from .config import Config, parse_config, parse_stop_tokens
from .files import CONFIG, GENERATION, Files, read_json
from .hub import NoNetwork
from .llama import Llama
from .planning import Microbatches, check_microbatches
from .tokenizer import tokenizer_from

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_STORED_DTYPES = dict(zip(("F64", "F32", "BF16", "F16"), DTYPES, strict=True))


def load_model(
    folder_or_hub_id: str | os.PathLike[str],
    group: Group,
    stage: str | Stage = "async",
    dtype: torch.dtype | None = None,
    microbatches: Microbatches = 1,
    regather: bool = False,
) -> Llama:
    """This rank's shards of a Llama or Qwen: from a folder, from the Hugging Face hub, or the small seeded "builtin".

    `stage` is one of `minitp.STAGES`, or a `Stage` of your own. `dtype` defaults to config.json's, and failing that
    to the weights' own; on a GPU without bfloat16, such as a T4, float16 takes its place.

    With `ring` or `async`, a batch can go through the layers as several `microbatches`, each of whose transfers hide
    behind the others' work. "auto" measures which count is fastest. `regather` saves memory: a projection keeps only
    this rank's shard of its input, and backward gathers that again.
    """
    if not isinstance(group, Group):
        raise TypeError(f"expected a minitp Group, not {group!r}. minitp.init() makes one, also for a single process.")
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be torch.float64, float32, bfloat16 or float16, not {dtype!r}.")
    check_microbatches(microbatches)
    return model_from(files_of(folder_or_hub_id), group, stage, dtype, microbatches, regather)


def model_from(
    files: Files | None,
    group: Group,
    stage: str | Stage,
    dtype: torch.dtype | None,
    microbatches: Microbatches = 1,
    regather: bool = False,
) -> Llama:
    config = read_config(files)
    if files is None:
        return seeded_model(config, group, stage, dtype, microbatches, regather)

    model = Llama(config, _own_stage(stage, group, microbatches, regather), microbatches)  # it refuses some splits
    model._files = files
    with ExitStack() as open_files:
        stored = _open_weights(files, model, open_files)
        dtype = dtype or _native(model.config.dtype or _STORED_DTYPES[stored[_EMBEDDING].get_dtype()], group)
        return _fill(model, lambda name, _: stored[name], dtype)


def seeded_model(
    config: Config,
    group: Group,
    stage: str | Stage = "async",
    dtype: torch.dtype | None = None,
    microbatches: Microbatches = 1,
    regather: bool = False,
) -> Llama:
    """With random weights, as the built-in model has."""
    model = Llama(config, _own_stage(stage, group, microbatches, regather), microbatches)
    return _fill(model, builtin.whole_tensor, dtype or torch.float32)


def _own_stage(stage: str | Stage, group: Group, microbatches: Microbatches, regather: bool) -> Stage:
    stage = resolve_stage(stage, group)
    if regather or (microbatches == "auto" and isinstance(stage, Async)):
        stage = copy.copy(stage)  # both change it, and the caller's may serve other models too
    if regather:
        if not isinstance(stage, FusedStage):
            raise ValueError(f"regather needs the stage 'ring' or 'async', not {type(stage).__name__}.")
        stage.regather = True
    return stage


def load_tokenizer(folder_or_hub_id: str | os.PathLike[str]) -> Tokenizer:
    """The checkpoint's tokenizer, with its added tokens. It needs no network once the files are cached."""
    if is_builtin(folder_or_hub_id):
        raise ValueError("the built-in model has no tokenizer: its tokens are bytes, as in list(text.encode()).")
    return tokenizer_from(Files(folder_or_hub_id))


def is_builtin(source: str | os.PathLike[str]) -> bool:
    return source == builtin.NAME and not Path(builtin.NAME, CONFIG).exists()


def files_of(source: str | os.PathLike[str]) -> Files | None:
    """None stands for the built-in model, which has no files."""
    return None if is_builtin(source) else Files(source)


def read_config(files: Files | None) -> Config:
    if files is None:
        return parse_config(dict(builtin.CONFIG))
    config = parse_config(read_json(files.find(CONFIG)))
    try:
        path = files.optional(GENERATION)
    except NoNetwork:  # a model whose weights are cached still has to load
        say(f"the hub cannot be reached, so {files.name} stops where its {CONFIG} says: no {GENERATION} is cached.")
        return config
    if path:  # a chat model lists its end of turn only here
        return replace(config, stop_tokens=parse_stop_tokens(read_json(path), GENERATION) or config.stop_tokens)
    return config


def check_weights(files: Files | None, config: Config) -> dict[str, list[int]]:
    """Fetch the weights, and raise what `load_model` would, without any ranks. Returns each parameter's shape."""
    model = Llama(config, Megatron(Group(None, torch.device("cpu"), timeout=1)))
    if files is not None:
        with ExitStack() as open_files:
            _open_weights(files, model, open_files)
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}


def open_tensors(path: Path) -> Any:
    """A safetensors file. Only its header is read here, and checked against the file's length."""
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
        cause = "it is only a Git LFS pointer, so run `git lfs pull`" if is_pointer else error
        raise ValueError(f"{path} is damaged or incomplete: {cause}.") from None


def _native(dtype: torch.dtype, group: Group) -> torch.dtype:
    if dtype != torch.bfloat16 or half_dtype(group) == dtype:
        return dtype
    if group.rank == 0:
        say(
            "loading this bfloat16 checkpoint as float16, because the GPU only emulates bfloat16. `dtype` overrides it."
        )
    return torch.float16


def _fill(model: Llama, find: Callable[[str, list[int]], Any], dtype: torch.dtype) -> Llama:
    """`find` gives a tensor, or a file's handle of one, from its name and shape."""
    for name, like in list(model.named_parameters()):
        values = read_like(find(name, list(like.shape)), like, model.stage.group.device, dtype)
        path, _, kind = name.rpartition(".")
        setattr(model.get_submodule(path), kind, torch.nn.Parameter(values))
    model._tie()
    return model


def read_like(stored: Any, like: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Reads only this rank's part, and lays it out as `like` is."""
    values = cut_like(like.local if isinstance(like, Shard) else like, _read_local(stored, like).to(device, dtype))
    # A copy, because a view would keep the whole tensor, or the whole file, in memory.
    values = values.clone(memory_format=torch.contiguous_format)
    return Shard(values, like.sharding) if isinstance(like, Shard) else values


def _read_local(stored: Any, like: Tensor) -> Tensor:
    if not isinstance(like, Shard):
        return stored[:]
    (span,) = like.sharding.held[like.sharding.group.rank]
    index = (slice(None),) * like.sharding.dim + (slice(span.start, span.stop),)
    return stored[index] if span else torch.empty(like.sharding.local_shape)


def _open_weights(files: Files, model: Llama, open_files: ExitStack) -> dict[str, Any]:
    """Each tensor's handle, from which slices can be read."""
    stored: dict[str, Any] = {}
    for path in files.weight_files():
        file = open_files.enter_context(open_tensors(path))
        names = file.keys()
        if repeated := [name for name in names if name in stored]:
            raise ValueError(f"{path} holds {_some(repeated)}, and so does an earlier file: one of them is stale.")
        stored |= {name: file.get_slice(name) for name in names}
    if model.config.tied and _HEAD in stored:
        stored.setdefault(_EMBEDDING, stored[_HEAD])  # a writer may keep either of the two names
    _check_tensors(stored, model, files.name)
    return stored


def _check_tensors(stored: dict[str, Any], model: Llama, source: str) -> None:
    wanted = dict(model.named_parameters(remove_duplicate=_HEAD not in stored))
    # Old checkpoints hold RoPE's frequencies, which follow from config.json.
    unexplained = [name for name in stored if name not in wanted and not name.endswith("rotary_emb.inv_freq")]
    missing = [name for name in wanted if name not in stored]
    problems = [f"lacks {_some(missing)}"] if missing else []
    if unexplained:
        problems.append(f"holds {_some(unexplained)}, which its config.json does not explain")
    if problems:
        raise ValueError(f"{source} {', and '.join(problems)}.")

    for name, like in wanted.items():
        shape, dtype = stored[name].get_shape(), stored[name].get_dtype()
        if shape != list(like.shape):
            raise ValueError(f"{name} in {source} has shape {shape}, but config.json implies {list(like.shape)}.")
        if dtype not in _STORED_DTYPES:
            raise ValueError(f"{name} in {source} is stored as {dtype}, which is none of {', '.join(_STORED_DTYPES)}.")
    if model.config.tied and _HEAD in stored:
        head, embedding = (_read_local(stored[name], wanted[name]) for name in (_HEAD, _EMBEDDING))
        if not torch.equal(head, embedding):
            raise ValueError(f"{source} sets tie_word_embeddings, but its {_HEAD} differs from its embedding.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
