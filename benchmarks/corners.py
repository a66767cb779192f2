"""Away from the real layers: other dtypes, powers, windows and sizes, and a whole net.

Each section yields the rows of a table, its heading first.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import lrnjax
from benchmarks import alexnet, baselines, checking, timing
from benchmarks.checking import oracle

Table = Iterator[list[str]]

LAST, FIRST = (32, 55, 55, 96), (32, 96, 55, 55)


def _corner_cases() -> Iterator[tuple[str, tuple[int, ...], str, dict[str, Any]]]:
    for layout, shape, axis, space in [("last", LAST, 3, (1, 2)), ("first", FIRST, 1, (2, 3))]:
        for dtype in ("bfloat16", "float16"):
            yield f"{dtype}, {layout}", shape, dtype, {"axis": axis}
        for beta in (0.5, 0.6, 1.0):
            yield f"beta {beta}, {layout}", shape, "float32", {"axis": axis, "beta": beta}
        for size in (2, 4, 7, 11):
            yield f"size {size}, {layout}", shape, "float32", {"axis": axis, "size": size}
        yield f"within-channel 3×3, {layout}", shape, "float32", {"axis": space, "size": 3}
        yield f"l2_normalize, {layout}", shape, "float32", {"axis": axis}
    yield "3 channels, last", (64, 224, 224, 3), "float32", {"axis": 3}
    yield "3×3 maps, first", (4096, 256, 3, 3), "float32", {"axis": 1}


def corners() -> Table:
    """Forward plus backward, over the float32 floor (7 arrays; 5 for `l2_normalize`)."""
    yield ["Case, channels", "lrnjax, ms", "lrnjax ÷ floor", "xla ÷ floor"]
    for name, shape, dtype, kwargs in _corner_cases():
        wide = jax.device_put(checking.inputs(shape), may_alias=False)
        x, g = (v.astype(dtype) for v in wide)
        if name.startswith("l2"):
            f, reference, floor = lrnjax.l2_normalize, oracle.l2_all, baselines.floor_recomputing
        else:
            f, reference, floor = lrnjax.local_response_norm, oracle.lrn_all, baselines.floor_cached
        expected = reference(checking.ends(x), checking.ends(g), **kwargs)[::2]
        calls = {"floor": timing.recycling(floor, *wide)}
        for implementation in (None, "xla"):
            norm = functools.partial(f, **kwargs, implementation=implementation)
            call = calls[implementation] = timing.recycling(baselines.both_ways(norm), x, g)
            checking.error([checking.ends(v) for v in call()], expected, dtype)
        least, ours, xla = timing.side_by_side(calls).values()
        yield [name, f"{ours * 1e3:.1f}", f"{ours / least:.2f}", f"{xla / least:.1f}"]


def whole_net() -> Table:
    """AlexNet at batch 16: each way's time, and what it adds to the net without LRN."""
    params, labels = alexnet.init(jax.random.key(0)), jnp.arange(16)
    images = jax.random.normal(jax.random.key(1), (16, *alexnet.IMAGE))
    ours = functools.partial(lrnjax.local_response_norm, **alexnet.LRN)
    norms: dict[str, baselines.Norm] = {
        "no LRN": lambda x: x,
        "lrnjax": ours,
        "xla": functools.partial(ours, implementation="xla"),
        "hand-written": functools.partial(baselines.hand_written, **alexnet.LRN),
    }
    yield ["AlexNet, ms", *norms]
    for name, f, args in [
        ("inference", alexnet.apply, (params, images)),
        ("training step", alexnet.train_step, (params, images, labels)),
    ]:
        calls = {k: timing.plain(functools.partial(f, norm=v), *args) for k, v in norms.items()}
        base, *others = timing.side_by_side(calls, rounds=25, slow_rounds=15).values()
        yield [name, f"{base * 1e3:.0f}", *(f"{t * 1e3:.0f} ({t / base - 1:+.1%})" for t in others)]


def _both_ways(shape: tuple[int, ...], **kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    norm = functools.partial(lrnjax.local_response_norm, **kwargs)
    return baselines.both_ways(norm), *jax.device_put(checking.inputs(shape), may_alias=False)


def more_data() -> Table:
    """Forward plus backward on 96×55×55 at batch 640, over the same at batch 64 (74 MB)."""
    yield ["Channels", "time", "memory"]
    for layout, shape, axis in [("last", LAST, 3), ("first", FIRST, 1)]:
        work = {n: _both_ways((n, *shape[1:]), axis=axis) for n in (64, 640)}
        small, large = timing.side_by_side(
            {n: timing.recycling(*v) for n, v in work.items()}, slow_rounds=5
        ).values()
        used = [jax.jit(f).lower(*args).compile().memory_analysis() for f, *args in work.values()]
        less, more = (m.temp_size_in_bytes + m.output_size_in_bytes for m in used)
        yield [layout, f"{large / small:.1f}×", f"{more / less:.1f}×"]


def wide_windows() -> Table:
    """Forward plus backward on 2,048 channels by 512 pixels: ms to run, and to compile."""
    sizes = (5, 17, 65, 257, 1025)
    yield ["Size", *map(str, sizes)]
    for implementation in (None, "xla"):
        for layout, shape, axis in [("last", (512, 2048), 1), ("first", (2048, 512), 0)]:
            calls, compiling = {}, []
            for size in sizes:
                f, *args = _both_ways(shape, size=size, axis=axis, implementation=implementation)
                start = time.perf_counter()
                jax.jit(f).lower(*args).compile()
                compiling.append(time.perf_counter() - start)
                calls[size] = timing.recycling(f, *args)
            pairs = zip(timing.side_by_side(calls).values(), compiling, strict=True)
            name = f"{implementation or 'lrnjax'}, {layout}"
            yield [name, *(f"{run * 1e3:.1f} / {build * 1e3:.0f}" for run, build in pairs)]


def overhead() -> Table:
    """One call on a 1×4×4×8 array."""
    x = jnp.ones((1, 4, 4, 8))
    calls = {
        "jitted `x * 2`": timing.plain(baselines.floor_forward, x),
        "jitted lrnjax": timing.plain(lrnjax.local_response_norm, x),
        "eager lrnjax": lambda: lrnjax.local_response_norm(x).block_until_ready(),
    }
    yield ["", *calls]
    yield ["µs", *(f"{t * 1e6:.1f}" for t in timing.side_by_side(calls, rounds=15).values())]


SECTIONS: dict[str, Callable[[], Table]] = {
    "corners": corners,
    "alexnet": whole_net,
    "scaling": more_data,
    "windows": wide_windows,
    "overhead": overhead,
}
