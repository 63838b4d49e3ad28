"""One Llama that runs on every stage."""

from .checkpoints import load_model, load_tokenizer
from .generation import generate
from .saving import save_model
from .unsplit import clip_grad_norm_, full_gradients, full_state_dict

__all__ = [
    "clip_grad_norm_",
    "full_gradients",
    "full_state_dict",
    "generate",
    "load_model",
    "load_tokenizer",
    "save_model",
]
