"""The contenders that use PyTorch's tensors: PyTorch itself, eager and compiled, and cuDNN."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.checking import AMPLITUDE
from benchmarks.gpu import cudnn
from benchmarks.gpu.cases import Case, Measure, check, milliseconds

DEVICE = "cpu" if os.environ.get("JAX_PLATFORMS") == "cpu" else "cuda"


def _random(case: Case) -> Any:
    """Indexed as NCHW, whatever the order in memory."""
    v = (torch.randn(case.shape, device=DEVICE) * AMPLITUDE).to(getattr(torch, case.dtype))
    return v.permute(0, 3, 1, 2) if case.last else v


def _ends(case: Case, v: Any) -> Any:
    """The first and last images, indexed as `case.shape`."""
    v = v.detach()[:: case.batch - 1]
    return (v.permute(0, 2, 3, 1) if case.last else v).float().cpu().numpy()


def _seconds(call: Callable[[], Any], n: int) -> float:
    if DEVICE == "cpu":
        began = time.perf_counter()
        for _ in range(n):
            call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)  # about 10 ms, in which Python gets ahead of the device
    start.record()
    for _ in range(n):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _functions(name: str, case: Case) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`y = forward(x)` and `dx = both(x, g)`, which runs forward and then backward."""
    if name == "cudnn":
        if DEVICE == "cpu":
            raise RuntimeError("cuDNN needs a GPU")
        torch.backends.cudnn.version()  # loads PyTorch's own copy of the library
        layer = cudnn.LRN(case, torch.cuda.current_stream().cuda_stream)

        def forward(x: Any) -> Any:
            y = torch.empty_like(x)
            layer.forward(x.data_ptr(), y.data_ptr())
            return y

        def both(x: Any, g: Any) -> Any:
            y, dx = forward(x), torch.empty_like(x)
            layer.backward(*(v.data_ptr() for v in (y, g, x, dx)))
            return dx

        return forward, both

    def norm(x: Any) -> Any:
        return torch.nn.functional.local_response_norm(x, **kwargs)

    kwargs = case.kwargs
    if name == "torch.compile":
        torch.compiler.config.recompile_limit = 256  # past it, new shapes would run eagerly
        norm = torch.compile(norm, dynamic=False, fullgraph=True)

    def differentiate(x: Any, g: Any) -> Any:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(norm(x), x, g)[0]

    return norm, differentiate


def prepare(name: str, case: Case) -> Measure:
    forward, both = _functions(name, case)
    if name == "torch.compile":
        forward(_random(case))
        both(_random(case), _random(case))
        torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        xs, gs = ([_random(case) for _ in range(case.copies)] for _ in range(2))
        x, g = xs[0], gs[0]
        results = {"y": [_ends(case, forward(x))], "dx": [_ends(case, both(x, g))]}
        before = None if name == "cudnn" else case.layer.size // 2
        error = check(case, _ends(case, x), _ends(case, g), results, before=before)
        calls = {"forward": lambda: list(map(forward, xs)), "both": lambda: list(map(both, xs, gs))}
        ms = {
            key: milliseconds(functools.partial(_seconds, call), case.copies)
            for key, call in calls.items()
        }
        return {"ms": ms, "error": error, "torch": torch.__version__}

    return measure
