"""The recipe that needs PyTorch."""

import numpy as np

from tests.docs import recipes


def test_a_pytorch_net_in_flax(torch, close):
    torch.manual_seed(0)
    names = recipes.run("A PyTorch net in Flax", snippets=2)
    x = 5 * names["x"]  # so that LRN divides by much more than 1
    close(names["ours"](np.moveaxis(x.numpy(), 1, -1)), names["theirs"](x).detach())
