"""minitp: from naive tensor parallelism to async-TP, small enough to read."""

from . import analysis
from .interop.from_linear import ColumnLinear, RowLinear
from .interop.region import split_sequence
from .interop.report import fusion_report
from .interop.verify import verify
from .model import clip_grad_norm_, full_gradients, full_state_dict, generate, load_model, load_tokenizer, save_model
from .profiling import Trace, profile
from .ranks import Group, RankError, init, launch
from .shards import Shard
from .stages import STAGES, all_gather_matmul, matmul_reduce_scatter

__version__ = "0.1.0"

__all__ = [
    "STAGES",
    "ColumnLinear",
    "Group",
    "RankError",
    "RowLinear",
    "Shard",
    "Trace",
    "all_gather_matmul",
    "analysis",
    "clip_grad_norm_",
    "full_gradients",
    "full_state_dict",
    "fusion_report",
    "generate",
    "init",
    "launch",
    "load_model",
    "load_tokenizer",
    "matmul_reduce_scatter",
    "profile",
    "save_model",
    "split_sequence",
    "verify",
]
