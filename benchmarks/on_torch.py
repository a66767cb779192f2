"""LRN, the LRN-pool and L2 on PyTorch's tensors: eager, compiled, and in cuDNN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import functional

from benchmarks import checking, cudnn
from benchmarks.cases import FORWARD, Case
from benchmarks.peers import constants
from benchmarks.timing import Call


def _steps(contender: str, case: Case) -> tuple[Callable[[Any], Any], Any]:
    """The normalization and the max-pool, on tensors indexed as NCHW in any order in memory."""
    if case.operator == "l2":
        return functional.normalize, None
    lrn = constants(case)
    geometry = [case.kwargs.get(name) for name in ("window_shape", "strides", "ceil_mode")]
    if contender == "cuDNN":
        pool = cudnn.max_pool(*geometry, last=case.last) if case.operator == "pool" else None
        return cudnn.lrn(*lrn, last=case.last), pool
    return (
        lambda v: functional.local_response_norm(v, *lrn),
        lambda v: functional.max_pool2d(v, *geometry[:2], ceil_mode=geometry[2]),
    )


def call(contender: str, case: Case, passes: str) -> Call | None:
    """On the kind of device that JAX uses."""
    if contender == "cuDNN" and (case.operator == "l2" or case.dtype == "bfloat16"):
        return None
    norm, pool = _steps(contender, case)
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

    device = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")
    torch.cuda.empty_cache()  # JAX shares the GPU's memory
    x, g, *parameters = checking.inputs(
        case, lambda v, dtype: torch.tensor(v).to(device, getattr(torch, dtype))
    )
    leaves = [v.requires_grad_(passes != FORWARD) for v in (x, *parameters)]

    def start() -> list[Any]:
        y = f(*leaves)
        return [y] if passes == FORWARD else [y.detach(), *torch.autograd.grad(y, leaves, g)]

    synchronize = torch.get_device_module(device).synchronize
    return Call(start, lambda _: synchronize(), lambda v: v.float().cpu().numpy())
