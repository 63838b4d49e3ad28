import copy

import torch
from torch import nn

import minitp
from minitp.shards.tensor import whole
from tests.helpers import values


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 10), nn.Linear(5, 4)

    def forward(self, x):
        return self.down(torch.mul(*self.up(self.norm(x)).chunk(2, -1)))


def fused(group=None, seed=0, stage="async"):
    """Neither 2 nor 3 ranks divide its 5 hidden units. Without a group it is unsplit."""
    torch.manual_seed(seed)
    model = Fused().double()
    if group is not None:
        model.up = minitp.ColumnLinear(model.up, group, stage, parts=[5, 5])
        model.down = minitp.RowLinear(model.down, group, stage)
        minitp.split_sequence(model)
    return model


def loss_of(model, seed=0):
    return (model(values(seed, 2, 6, 4)) - values(seed + 50, 2, 6, 4)).square().mean()


def every_kind(group):
    """Parameters that are split by rows, by columns, in parts, with shared rows, and with none on some ranks."""
    from tests.model.common import small_builtin

    model, llama = fused(group), small_builtin(group, 1, dtype=torch.float64)
    attention = llama.model.layers[0].self_attn
    assert bool(attention.k_proj.weight.sharding.shared) == (group.size == 3)
    starved = minitp.ColumnLinear(nn.Linear(3, 1).double(), group)
    return copy.deepcopy([model.up.weight, model.up.bias, model.down.weight, attention.k_proj.weight, starved.weight])


def wholes(tensors):
    return [whole(x.detach()).clone() for x in tensors]
