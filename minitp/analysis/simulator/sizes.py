"""The sizes of a model to predict: built in, or from a config.json."""

from dataclasses import dataclass
from pathlib import Path

from ...model.config import parse_sizes, read_count
from ...model.files import read_json


@dataclass(frozen=True)
class Sizes:
    name: str
    layers: int
    dim: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int = 128
    vocab: int = 128256
    tied: bool = False
    window: int | None = None  # how far back attention looks


MODELS = {
    sizes.name: sizes
    for sizes in (
        Sizes("llama3-8b", 32, 4096, 14336, 32, 8),
        Sizes("llama3-70b", 80, 8192, 28672, 64, 8),
        Sizes("llama3-405b", 126, 16384, 53248, 128, 8),
    )
}


def load_sizes(name: str) -> Sizes:
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    path = Path(name).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise ValueError(f"{name!r} is neither a config.json nor one of {', '.join(MODELS)}.")
    config = read_json(path)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    window = (
        read_count(config, "sliding_window")
        if config.get("sliding_window") and config.get("use_sliding_window", True)
        else None
    )
    if experts := next((key for key in config if "experts" in key and config[key]), None):
        raise ValueError(f"{path} has {experts}, but only dense models shaped like Llama are modelled.")
    return Sizes(name, **parse_sizes(config), window=window)
