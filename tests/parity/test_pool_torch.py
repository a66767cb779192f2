"""The fused LRN-pool against PyTorch's separate calls, live."""

import functools
import itertools

import jax
import numpy as np
import pytest

import lrnjax
from tests import oracle


@pytest.mark.parametrize("implementation", ["xla", "native"])
@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("size", "window", "stride", "padding", "ceil_mode"),
    [(5, 3, 2, 0, False), (5, 3, 2, 0, True), (4, 2, 2, 1, True), (2, 5, 1, 2, False)],
)
def test_values_and_gradients(
    torch, implementation, pool_first, ties, size, window, stride, padding, ceil_mode
):
    # With this seed, no two maxima are so close that float32 and float64 rank them differently.
    x, bias = oracle.random((2, 6, 10, 9), seed=4), oracle.random(6, seed=1)
    if ties:  # whole pixels repeat, so that their normalized values do too
        x = np.repeat(np.round(x[:, :1]), 6, 1) + np.float32(np.arange(6) / 8)[:, None, None]

    def lrn(v):
        # PyTorch's last bit depends on an element's place in the tensor, and would break ties.
        y = F.local_response_norm(v, size, alpha=2.0)
        return y + (y.float() - y).detach()

    F = torch.nn.functional
    leaves = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (x, bias)]
    steps = [lrn, lambda v: F.max_pool2d(v, window, stride, padding, ceil_mode=ceil_mode)]
    y = F.relu(leaves[0] + leaves[1][:, None, None])
    for step in reversed(steps) if pool_first else steps:
        y = step(y)
    g = 1 + abs(oracle.random(y.shape, seed=2))
    expected = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(g, dtype=torch.float64))

    def fused(x, bias):
        return lrnjax.local_response_norm_pool(
            x,
            **lrnjax.conventions.torch(size, alpha=2.0, axis=1),
            bias=bias,
            relu=True,
            window_shape=(window, window),
            strides=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            pool_first=pool_first,
            implementation=implementation,
        )

    actual, pullback = jax.vjp(fused, x, bias)
    for ours, theirs in zip((actual, *pullback(g)), expected, strict=True):
        oracle.assert_close(ours, theirs.numpy())


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_every_small_geometry(torch, ceil_mode):
    """lrnjax pools the same elements as PyTorch, and refuses the same windows."""
    for length, window, stride in itertools.product(range(1, 7), range(1, 7), range(1, 5)):
        x = oracle.random((2, length), seed=length)
        for padding in range(window // 2 + 1):
            pooling = {"strides": stride, "padding": padding, "ceil_mode": ceil_mode}
            ours = functools.partial(
                lrnjax.local_response_norm_pool, x, 1, alpha=0, axis=0, window_shape=(window,)
            )
            try:
                expected = torch.nn.functional.max_pool2d(
                    torch.tensor(x[:, None]), (1, window), stride, (0, padding), 1, ceil_mode
                )
            except RuntimeError:
                with pytest.raises(ValueError, match="window_shape must fit"):
                    ours(**pooling)
            else:
                oracle.assert_close(ours(**pooling), expected.numpy()[:, 0])
