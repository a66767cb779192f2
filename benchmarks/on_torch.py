"""LRN, alone and with its max-pool, on PyTorch's tensors: eager, compiled, and in cuDNN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.cases import FORWARD, Case


def _steps(case: Case, contender: str) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """LRN and max-pool, on tensors that are indexed as NCHW, whatever their order in memory."""
    options = case.kwargs
    constants = [options[name] for name in ("size", "alpha", "beta", "k")]
    geometry = [options.get(name) for name in ("window_shape", "strides", "ceil_mode")]
    if contender == "cuDNN":
        from benchmarks import cudnn

        pool = cudnn.max_pool(*geometry, last=case.last) if case.operator == "pool" else None
        return cudnn.lrn(*constants, last=case.last), pool
    return (
        lambda v: functional.local_response_norm(v, *constants),
        lambda v: functional.max_pool2d(v, *geometry[:2], ceil_mode=geometry[2]),
    )


def program(case: Case, contender: str, passes: str) -> Callable[..., list[Any]]:
    """As `contenders.program`."""
    norm, pool = _steps(case, contender)
    last, pool_first = case.last, case.kwargs.get("pool_first")

    def f(x: Any, bias: Any = None) -> Any:
        x = x.permute(0, 3, 1, 2) if last else x
        if bias is None:
            y = norm(x)
        else:
            u = (x + bias.to(x.dtype)[:, None, None]).relu_()
            y = norm(pool(u)) if pool_first else pool(norm(u))
        return y.permute(0, 2, 3, 1) if last else y

    if contender == "torch.compile":
        # Its cache is keyed on the code, and it stops compiling after a few entries.
        f.__code__ = f.__code__.replace()
        f = torch.compile(f, dynamic=False, fullgraph=True)

    def run(x: Any, g: Any, *parameters: Any) -> list[Any]:
        if passes == FORWARD:
            return [f(x, *parameters)]
        leaves = [v.detach().requires_grad_() for v in (x, *parameters)]
        y = f(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, g)]

    return run
