"""One suite of values and gradients, for every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import check_lrn, each, jit_quickly, on

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]
LAST, FIRST = ((3, 5, 7, 96), -1), ((3, 19, 13, 13), 1)


@each(
    "dtype shape axis",
    kernels=[(dtype, *layout) for dtype in ("float16", "bfloat16") for layout in (LAST, FIRST)],
    native=[("float64", *LAST), ("float64", *FIRST)],
    xla=[("bfloat16", *LAST)],
    conv=[("float64", *FIRST)],
)
@pytest.mark.usefixtures("no_redo")
def test_dtypes_and_layouts(implementation, x64, dtype, shape, axis):
    x = oracle.random(shape, jnp.dtype(dtype))
    check_lrn(implementation, x, 5, alpha=2.0, k=1.5, axis=axis)


@each(
    "size before axis",
    kernels=[(1, None, 1), (2, None, 2), (2, 1, 1), (4, 2, 2), (5, 0, 1), (5, 4, 2), (31, 30, 1)],
    native=[(11, None, 2), (40, 7, 2)],
    xla=[(1, None, 1), (4, 2, 2), (31, 30, 1)],
    conv=[(40, 7, 2)],
)
@pytest.mark.usefixtures("no_redo")
def test_windows(implementation, size, before, axis):
    x = oracle.random((2, 43, 70))
    check_lrn(implementation, x, size, alpha=0.7, before=before, axis=axis, reduction="sum")


@each("beta", kernels=[(0,), (0.3,), (0.5,), (1,), (2.5,), (-1.25,)], xla=[(0.3,), (-1.25,)])
@pytest.mark.usefixtures("no_redo")
def test_any_beta(implementation, beta):
    check_lrn(implementation, oracle.random((9, 64)), 3, alpha=2.0, beta=beta)


@each(
    "shape size axis before",
    native=[
        ((2, 9, 8, 5), 3, (1, 2), None),
        ((2, 5, 9, 37), 3, (2, 3), None),
        ((2, 9, 3, 8), (4, 2), (3, 1), (3, 0)),
        ((7, 6), [3, 1], range(2), None),
        ((2, 20, 21), (19, 3), (1, 2), 1),
    ],
    xla=[((4, 20, 6), (3, 19, 2), (0, 1, 2), 1)],
    conv=[((2, 9, 3, 8), (4, 2), (3, 1), (3, 0))],
)
@pytest.mark.usefixtures("no_redo")
def test_within_channel(implementation, shape, size, axis, before):
    check_lrn(implementation, oracle.random(shape), size, alpha=4.0, axis=axis, before=before)


@each("seed", native=[(seed,) for seed in range(8)], xla=[(8,), (11,)])
@pytest.mark.usefixtures("no_redo")
def test_random_calls(implementation, x64, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 3, 5, 8, 13], rng.integers(1, 6)))
    axis = tuple(rng.permutation(len(shape))[: rng.integers(1, 3)])
    size = tuple(rng.integers(1, 9, len(axis)))
    check_lrn(
        implementation,
        oracle.random(shape, DTYPES[seed % 4], seed),
        size,
        alpha=rng.uniform(0.5, 3),
        beta=rng.choice([0.75, rng.uniform(0.1, 1.5)]),
        k=rng.uniform(0.5, 2),
        axis=axis,
        reduction=str(rng.choice(["mean", "sum"])),
        before=tuple(rng.integers(n) for n in size),
    )


@pytest.mark.parametrize(
    ("size", "axis", "cache_scale"),
    [(4, 2, False), ((3, 2), (1, 2), False), ((5, 4), (1, 2), True)],
)
@pytest.mark.parametrize("form", ["gpu"], indirect=True)
def test_the_forms_for_accelerators(form, size, axis, cache_scale):
    x, g = oracle.random((2, 6, 21)), oracle.random((2, 6, 21), seed=1)
    x[0, 0, 0], x[1, :, 3:] = np.nan, 0
    kwargs = {"size": size, "axis": axis, "alpha": 0.7, "k": 0}
    f = functools.partial(
        lrnjax.local_response_norm, implementation="xla", cache_scale=cache_scale, **kwargs
    )
    (dx,) = jit_quickly(lambda x, g: jax.vjp(f, x)[1](g))(x, g)
    oracle.assert_close(dx, oracle.lrn_grad(x, g, **kwargs))


def test_defaults():
    x = 100 * oracle.random((4, 12))
    expected = oracle.lrn_all(x, x, 5, alpha=1e-4, beta=0.75, k=1, axis=-1, reduction="mean")
    oracle.assert_close(lrnjax.local_response_norm(x), expected[0])
    oracle.assert_close(lrnjax.local_response_norm_grad(x, x), expected[2])


@on("xla", "native", "pallas")
@pytest.mark.usefixtures("no_redo")
def test_grad_reads_the_scale_it_is_given(implementation):
    x, g = oracle.random((8, 128)), oracle.random((8, 128), seed=1)
    grad = functools.partial(lrnjax.local_response_norm_grad, implementation=implementation)
    other = oracle.lrn_scale(x, alpha=2.0, k=7.0)
    dx = jit_quickly(functools.partial(grad, alpha=2.0))(x, g, scale=other)
    oracle.assert_close(dx, oracle.lrn_grad(x, g, alpha=2.0, k=7.0))


@pytest.mark.parametrize(
    ("cache_scale", "return_scale", "traced"),
    [(False, False, True), (False, True, False), (True, False, False), (True, True, True)],
)
def test_residuals(cache_scale, return_scale, traced):
    x = jnp.ones((8, 128), jnp.bfloat16)

    def f(x, alpha):
        return lrnjax.local_response_norm(
            x,
            alpha=alpha if traced else 1.0,
            cache_scale=cache_scale,
            return_scale=return_scale,
        )

    pullback = jax.eval_shape(lambda x: jax.vjp(f, x, 1.0)[1], x)
    kept = sorted(v.dtype.name for v in jax.tree.leaves(pullback) if v.size > 1)
    assert kept == (["bfloat16", "float32"] if cache_scale else ["bfloat16"])


@each("cache_scale axis", native=[(False, 1), (True, (0, 2))], xla=[(False, (0, 2))])
@pytest.mark.usefixtures("no_redo")
def test_gradients_of_the_constants_and_through_the_scale(implementation, cache_scale, axis):
    x, g, h = (oracle.random((3, 6, 4), seed=seed) for seed in range(3))
    point = {"x": x, "alpha": 2.0, "beta": 0.6, "k": 1.5}

    def loss(point):
        y, scale = lrnjax.local_response_norm(
            **point,
            size=4,
            axis=axis,
            return_scale=True,
            cache_scale=cache_scale,
            implementation=implementation,
        )
        return (y * g + scale * h).sum()

    def reference(name, value):
        y, scale, _ = oracle.lrn_all(g=g, size=4, axis=axis, **point | {name: value})
        return (y * g + scale * h).sum()

    grads = jit_quickly(jax.grad(loss))(point)
    for name, value in point.items():
        oracle.assert_close(grads[name], oracle.slope(functools.partial(reference, name), value))


def test_new_constants_and_eager_calls_trace_nothing_again():
    traces = []

    def listener(event, *args, **kwargs):
        traces.append(event)

    x = oracle.random((3, 10))
    alphas = [jnp.float32(alpha) for alpha in (1, 2, 3)]

    def calls(alpha):
        y = lrnjax.local_response_norm(x, alpha=alpha)
        oracle.assert_close(y, oracle.lrn(x, alpha=float(alpha)))
        lrnjax.local_response_norm(x, 3, alpha=0.5)
        lrnjax.l2_normalize(x)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        calls(alphas[0])
        first = len(traces)
        for alpha in alphas[1:]:
            calls(alpha)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert 0 < first == len(traces)
