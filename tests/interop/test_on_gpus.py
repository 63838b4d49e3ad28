"""A converted model over the stand-in driver."""

from unittest import mock

import pytest
import torch
from torch import nn

import minitp
from tests.helpers import values
from tests.interop.common import mlp, split_mlp


def test_the_checks_of_a_batch_make_no_host_wait_and_still_refuse_another_one(stand_in):
    def run(group, driver, seed):
        generators = {group.device.index: torch.default_generator}
        with mock.patch.object(torch.cuda, "default_generators", generators):
            for stage in ("megatron", "async"):
                model = split_mlp(mlp(nn.Dropout())[1:], group, stage)  # without the norm, which stays on the CPU
                same, own = (values(each, 2, 4, 6).to(group.device) for each in (0, seed * group.rank))
                model(same).sum().backward()
                driver.syncs.clear()
                model(own).sum().backward()
                model[0].weight.grad.norm()
                assert driver.syncs == []

    stand_in(2, run, 0)
    with pytest.raises(minitp.RankError, match="differs between the ranks"):
        stand_in(2, run, 1)
