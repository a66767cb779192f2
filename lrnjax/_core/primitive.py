"""The JAX primitive that every back end runs behind.

A primitive delays the choice of back end until lowering, when the platform and the sharding
are known. It also gives opaque kernels the rules that JAX's transformations need. Its operands are
the leaves of `(op, x, residuals, linear)`, and it does one of the steps in `steps.py`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lrnjax._core import jax_compat, sharding, steps
from lrnjax._core.dispatch import LocalCall, Request, choose, differentiable_backend
from lrnjax._core.op import Op, Residuals, Target
from lrnjax._core.steps import Arrays, Call, Step

_primitive = jax_compat.Primitive("response_norm")
_primitive.multiple_results = True
_primitive.def_abstract_eval(steps.result_types)


def bind(
    step: Step,
    request: Request,
    op: Op,
    x: jax.Array,
    residuals: Residuals = (),
    linear: Arrays = (),
    wrt: tuple[str, ...] = (),
) -> Arrays:
    operands, tree = jax.tree.flatten((op, x, residuals))
    return _primitive.bind(*operands, *linear, call=Call(step, request, wrt, tree))


def inline(
    step: Step,
    request: Request,
    op: Op,
    x: jax.Array,
    residuals: Residuals = (),
    linear: Arrays = (),
    wrt: tuple[str, ...] = (),
) -> Arrays:
    """As `bind`, but in ordinary JAX operations, with no primitive."""
    operands, tree = jax.tree.flatten((op, x, residuals))
    return _inline(Call(step, request, wrt, tree), *operands, *linear)


def _for_each_example(call: Call, run: Callable[..., Arrays]) -> Callable[..., Arrays]:
    for _ in range(call.mapped_axes):
        run = jax.vmap(run)
    return run


def _inline(call: Call, *operands: jax.Array) -> Arrays:
    _, x, _, _ = call.unflatten(operands)
    backend = differentiable_backend(call.request.backends, call.request.name)
    run = functools.partial(steps.run, call, backend, Target("any"))
    with jax_compat.keeping_float64(x):
        types = steps.result_types(*map(jax.typeof, operands), call=call)
        return sharding.partitioned_by_xla(_for_each_example(call, run), x, types)(*operands)


def _lower(target: Target, *operands: jax.Array, call: Call) -> Arrays:
    op, x, _, _ = call.unflatten(operands)
    types = steps.result_types(*map(jax.typeof, operands), call=call)
    view, backends = sharding.local_view(x, op.axes, target), call.request.backends

    def run(*operands: jax.Array) -> Arrays:
        op, x, _, _ = call.unflatten(operands)
        x_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
        local = LocalCall(op, x_type, view.target, view.split_axes, mapped=call.mapped_axes > 0)
        name = choose(local, call.request, warn=True).name
        tangent = call.step == "tangent"
        backend = differentiable_backend(backends, name) if tangent else backends[name]
        return steps.run(call, backend, view.target, *operands)

    mapped = _for_each_example(call, run)
    if view.by_shard:
        partial_sums = [i for i, name in enumerate(call.wrt) if name != "x"]
        return sharding.on_each_shard(
            mapped, x, operands, types, partial_sums if call.step == "backward" else []
        )
    if target.partitioned:
        return sharding.partitioned_by_xla(mapped, x, types)(*operands)
    return mapped(*operands)


def _jvp(operands: Arrays, tangents: Sequence[jax.Array | None], *, call: Call) -> Any:
    """Differentiates the inline form. First derivatives come from `autodiff`, not from here."""
    active = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

    def of_active(values: dict[int, jax.Array]) -> Arrays:
        return _inline(call, *(values.get(i, v) for i, v in enumerate(operands)))

    _, result_tangents = jax.jvp(of_active, [{i: operands[i] for i in active}], [active])
    return _primitive.bind(*operands, call=call), result_tangents


def _transpose(
    cotangents: Sequence[jax.Array | None], operands: Sequence[jax.Array | None], *, call: Call
) -> Sequence[jax.Array | None]:
    fixed = operands[: call.tree.num_leaves]
    if any(v is None for v in fixed):
        raise NotImplementedError("normalization is not linear in x, so it has no transpose")
    nonzero = [c for c in cotangents if c is not None]
    if not nonzero:
        return [None] * len(operands)
    if call.step == "tangent":
        transposed = dataclasses.replace(call, step="backward")
    else:
        wrt = tuple(name for name, c in zip(call.wrt, cotangents, strict=True) if c is not None)
        transposed = dataclasses.replace(call, step="tangent", wrt=wrt)
    return [None] * len(fixed) + _primitive.bind(*fixed, *nonzero, call=transposed)


def _batch(
    operands: Arrays, mapped: Sequence[bool], batched: Callable[[int], jax.Array], *, call: Call
) -> Arrays:
    """Adds a batch axis to `x`. If parameters or their gradients differ by example, uses `vmap`."""
    op, _, residuals, _ = call.unflatten(operands)
    is_parameter = [True] * len(op.parameters) + [False] * (1 + len(residuals))
    is_parameter += [name != "x" for name in call.wrt] if call.step == "tangent" else [False]
    parameters = {i for i in range(len(operands)) if is_parameter[i]}
    per_example_gradients = call.step == "backward" and call.wrt != ("x",)
    if call.mapped_axes or per_example_gradients or any(mapped[i] for i in parameters):
        call, parameters = dataclasses.replace(call, mapped_axes=call.mapped_axes + 1), set()
    operands = [v if i in parameters else batched(i) for i, v in enumerate(operands)]
    return _primitive.bind(*operands, call=call)


def _drop_unused(used: Sequence[bool], *, call: Call) -> tuple[Sequence[bool], dict[str, Call]]:
    """XLA cannot remove a kernel's unread results, such as the residuals under `checkpoint`."""
    if call.step == "backward":
        wrt = tuple(itertools.compress(call.wrt, used))
        return used, {"call": dataclasses.replace(call, wrt=wrt)}
    if call.step == "forward" and not any(used[1:]):
        return used, {"call": dataclasses.replace(call, step="value")}
    return [True] * len(used), {"call": call}


@functools.partial(jax.jit, static_argnames=["call"])
def _compiled(*operands: jax.Array, call: Call) -> Arrays:
    return _primitive.bind(*operands, call=call)


@_primitive.def_impl
def _eager(*operands: jax.Array, call: Call) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


jax_compat.define_lowering(_primitive, _lower)
jax_compat.define_jvp(_primitive, _jvp)
jax_compat.define_transpose(_primitive, _transpose)
jax_compat.define_batching(_primitive, _batch)
jax_compat.define_dce(_primitive, _drop_unused)
