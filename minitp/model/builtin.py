"""A small Llama with seeded random weights, for when there is no network and no time."""

import zlib

import torch
from torch import Tensor

NAME = "builtin"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,  # a token is a byte
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "dtype": "float32",
}


def whole_tensor(name: str, shape: list[int]) -> Tensor:
    """Seeded by name and drawn whole, so that every stage and rank count splits the same model."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return 1 + 0.02 * noise if name.endswith("norm.weight") else 0.02 * noise
