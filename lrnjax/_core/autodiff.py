"""Applying an operator, with its back ends' hand-derived backward rule as the derivative.

The backward rule is a `custom_vjp`. On its own that forbids forward mode, so it is wrapped in a
`custom_jvp`, whose tangent is the transpose of the backward rule. `grad` transposes that tangent
again, and so runs the backward rule itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from lrnjax._core import sharding
from lrnjax._core.dispatch import Request, make_request
from lrnjax._core.jax_compat import is_zero_tangent
from lrnjax._core.op import Backends, Implementation, Op, Residuals
from lrnjax._core.primitive import bind, inline
from lrnjax._core.steps import Arrays

# Passed as `implementation`, this makes a public function return its back ends and its `Op`.
_DESCRIBE = object()


class _Options(NamedTuple):
    request: Request
    cache: bool
    return_residuals: bool
    wrt: tuple[str, ...] = ()  # what is being differentiated: names of parameters, and "x"


def apply(
    backends: Backends,
    op: Op,
    x: jax.Array,
    *,
    implementation: Implementation | None,
    cache: bool = True,
    return_residuals: bool = False,
) -> Any:
    """`y`, or `(y, *residuals)`, differentiable in `x` and in the parameters of `op`.

    Without `cache`, the backward rule gets no residuals, and recomputes them.
    """
    if implementation is _DESCRIBE:
        return backends, op
    return _apply(_Options(make_request(backends, implementation), cache, return_residuals), op, x)


def describe(
    function: Callable[..., Any],
    x: jax.ShapeDtypeStruct,
    kwargs: Mapping[str, Any],
    args: Sequence[Any] = (),
) -> tuple[Backends, Op]:
    """The back ends and the `Op` of a public function's call, with types in place of arrays.

    A `jax.ShapeDtypeStruct` may stand for any array among the arguments.
    """
    given: dict[Any, Any] = dict(enumerate([x, *args])) | dict(kwargs)
    keys = [key for key, value in given.items() if isinstance(value, jax.ShapeDtypeStruct)]

    def call(*traced: jax.Array) -> Any:
        values = given | dict(zip(keys, traced, strict=True))
        positional = [values.pop(i) for i in range(1 + len(args))]
        return function(*positional, **values, implementation=_DESCRIBE)

    return jax.eval_shape(call, *(given[key] for key in keys))


def input_gradient(
    backends: Backends,
    op: Op,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    implementation: Implementation | None,
) -> Any:
    """The backward rule alone, for an operator whose arrays all have the shape of `x`."""
    if implementation is _DESCRIBE:
        return backends, op
    return _input_gradient(make_request(backends, implementation), op, x, residuals, g)


@functools.partial(jax.jit, static_argnums=0)
def _apply(options: _Options, op: Op, x: jax.Array) -> Any:
    op, x = sharding.varying_alike((sharding.replicate(op), x))
    if options.request.name == "plain":
        results = inline("forward" if options.return_residuals else "value", options.request, op, x)
    else:
        results = _with_jvp(options, op, x)
    return tuple(results) if options.return_residuals else results[0]


@functools.partial(jax.jit, static_argnums=0)
def _input_gradient(
    request: Request, op: Op, x: jax.Array, residuals: Residuals, g: jax.Array
) -> jax.Array:
    operands = sharding.replicate(op), *sharding.sharded_alike((x, residuals, [g]))
    run = inline if request.name == "plain" else bind
    return run("backward", request, *sharding.varying_alike(operands), wrt=("x",))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _with_vjp(options: _Options, op: Op, x: jax.Array) -> Arrays:
    return bind("forward" if options.return_residuals else "value", options.request, op, x)


def _forward(options: _Options, op: Op, x: jax.Array) -> tuple[Arrays, Any]:
    save = options.cache or options.return_residuals
    y, *residuals = bind("forward" if save else "value", options.request, op, x)
    results = [y, *residuals] if options.return_residuals else [y]
    return results, (op, x, tuple(residuals) if options.cache else ())


def _backward(options: _Options, saved: Any, cotangents: Arrays) -> tuple[Op, jax.Array | None]:
    op, x, residuals = saved
    results = bind("backward", options.request, op, x, residuals, cotangents[:1], options.wrt)
    gradients = dict(zip(options.wrt, results, strict=True))
    dop = jax.tree.unflatten(jax.tree.structure(op), map(gradients.get, op.parameters))
    return dop, gradients.get("x")


_with_vjp.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _with_jvp(options: _Options, op: Op, x: jax.Array) -> Arrays:
    return _with_vjp(options, op, x)


def _jvp(options: _Options, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (op, x), (op_tangent, x_tangent) = primals, tangents
    inputs = op.parameters | {"x": x}
    tangent_of = op_tangent.parameters | {"x": x_tangent}
    active = {name: t for name, t in tangent_of.items() if not is_zero_tangent(t)}
    point = {name: inputs[name] for name in active}

    def arguments(values: dict[str, jax.Array]) -> tuple[Op, jax.Array]:
        return jax.tree.unflatten(jax.tree.structure((op, x)), (inputs | values).values())

    def with_backward_rule(values: dict[str, jax.Array]) -> tuple[jax.Array, Arrays]:
        y, *residuals = _with_vjp(options._replace(wrt=tuple(active)), *arguments(values))
        return y, residuals

    y, pullback, residuals = jax.vjp(with_backward_rule, point, has_aux=True)
    (dy,) = jax.linear_transpose(pullback, y)((active,))
    if not residuals:
        return [y], [dy]

    # The backward rule covers only y, so JAX differentiates the residuals that are returned.
    # The checkpoint keeps it from saving intermediate arrays.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def by_autodiff(values: dict[str, jax.Array]) -> Arrays:
        return inline("forward", options.request, *arguments(values))[1:]

    return [y, *residuals], [dy, *jax.jvp(by_autodiff, [point], [active])[1]]


_with_jvp.defjvp(_jvp, symbolic_zeros=True)
