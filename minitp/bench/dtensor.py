"""The peer: PyTorch's own tensor and sequence parallelism, on plain modules that hold the same weights as ours.

The plan is the usual one for a Llama. A sub-block's input is gathered once, its output is reduce-scattered, the norms
see a slice of the tokens, and the loss never gathers the logits.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from ..model import full_state_dict
from ..model.config import Config
from ..model.llama import Llama, Rotation, attend, rotate
from ..ranks import Group
from ..torch_internals import AsyncCollectiveTensor

_TOKENS = Shard(0)  # activations are [seq, batch, dim], as ours are


class _MLP(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(dim, hidden), _linear(dim, hidden)
        self.down_proj = _linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class _Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (_linear(config.dim, width) for width in (queries, keys, keys))
        self.o_proj = _linear(queries, config.dim)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = (
            rearrange(linear(x), "seq batch (head d) -> batch head seq d", d=self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, sharing = rotate(q, rotation), rotate(k, rotation), q.shape[1] // k.shape[1]
        mixed = attend(q, k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1), None)
        return self.o_proj(rearrange(mixed, "batch head seq d -> seq batch (head d)"))


class _Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attn, self.mlp = _Attention(config), _MLP(config.dim, config.hidden)
        self.input_layernorm = nn.RMSNorm(config.dim, config.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.dim, config.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation=rotation)
        return x + self.mlp(self.post_attention_layernorm(x))


class PeerLlama(nn.Module):
    """The built-in model `like`, split by DTensor, which needs the rank count to divide its KV heads."""

    def __init__(self, like: Llama, group: Group) -> None:
        super().__init__()
        config, weights = like.config, full_state_dict(like)
        self.frequencies = config.rope_frequencies()
        self.embed_tokens = nn.Embedding(config.vocab, config.dim)
        self.layers = nn.ModuleList(_Block(config) for _ in config.windows)
        self.norm, self.lm_head = nn.RMSNorm(config.dim, config.norm_eps), _linear(config.dim, config.vocab)
        self.load_state_dict({name.removeprefix("model."): weight for name, weight in weights.items()}, assign=True)
        plan = {
            "embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=_TOKENS),
            "layers.*.*_layernorm": SequenceParallel(sequence_dim=0),
            **_sub_block("layers.*.self_attn", "[qkv]_proj", "o_proj"),
            **_sub_block("layers.*.mlp", "[gu]*_proj", "down_proj"),
            "norm": SequenceParallel(sequence_dim=0),
            "lm_head": ColwiseParallel(input_layouts=_TOKENS, output_layouts=Shard(-1), use_local_output=False),
        }
        parallelize_module(self, _mesh(group), plan)

    def loss_and_backward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.embed_tokens(tokens.T)
        angles = torch.outer(torch.arange(tokens.shape[1], dtype=torch.float32), self.frequencies)
        rotation = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, rotation)
        with loss_parallel():
            loss = F.cross_entropy(self.lm_head(self.norm(x)).flatten(0, 1), labels.T.flatten())
            loss.backward()
        return loss


def peer_mlp(weights: list[Tensor], group: Group) -> nn.Module:
    """A SwiGLU MLP from a rank's tokens to a rank's tokens. The weights are whole, and [outputs, inputs]."""
    gate, up, down = weights
    mlp = _MLP(*down.shape)
    mlp.load_state_dict({"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}, assign=True)
    parallelize_module(nn.ModuleDict({"mlp": mlp}), _mesh(group), _sub_block("mlp", "[gu]*_proj", "down_proj"))
    return mlp


def arrived(tensors: list[Tensor]) -> list[Tensor]:
    """DTensor waits for a collective only when its result is first used, which would be after the clock has stopped."""
    return [tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor for tensor in tensors]


def _sub_block(name: str, columns: str, row: str) -> dict[str, ParallelStyle]:
    return {
        name: PrepareModuleInput(input_layouts=_TOKENS, desired_input_layouts=Replicate()),
        f"{name}.{columns}": ColwiseParallel(),
        f"{name}.{row}": RowwiseParallel(output_layouts=_TOKENS),
    }


def _mesh(group: Group) -> DeviceMesh:
    assert group.process_group is not None
    return DeviceMesh.from_group(group.process_group, group.device.type)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, device="meta")
