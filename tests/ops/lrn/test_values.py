"""One suite of values and gradients, for every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._core.op import Target
from lrnjax._ops.lrn import conv, xla
from lrnjax._ops.lrn.op import LRN, Window
from tests import oracle
from tests.support import check_lrn, skip_if_refused

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "axis"), [((3, 5, 7, 96), -1), ((3, 19, 13, 13), 1)])
def test_dtypes_and_layouts(implementation, x64, dtype, shape, axis):
    check_lrn(implementation, oracle.random(shape, dtype), 5, alpha=2.0, k=1.5, axis=axis)


@pytest.mark.parametrize(
    ("size", "before"),
    [(1, None), (2, None), (2, 1), (4, 2), (5, 0), (5, 4), (11, None), (31, 30), (40, 7)],
)
@pytest.mark.parametrize("axis", [1, 2])
def test_windows(implementation, size, before, axis):
    x = oracle.random((2, 43, 70))
    check_lrn(implementation, x, size, alpha=0.7, before=before, axis=axis, reduction="sum")


@pytest.mark.parametrize("beta", [0, 0.3, 0.5, 1, 2.5, -1.25])
def test_any_beta(implementation, beta):
    check_lrn(implementation, oracle.random((9, 64)), 3, alpha=2.0, beta=beta)


@pytest.mark.parametrize(
    ("shape", "size", "axis", "before"),
    [
        ((2, 9, 8, 5), 3, (1, 2), None),
        ((2, 5, 9, 37), 3, (2, 3), None),
        ((2, 9, 3, 8), (4, 2), (3, 1), (3, 0)),
        ((7, 6), [3, 1], range(2), None),
        ((2, 20, 21), (19, 3), (1, 2), 1),
        ((4, 5, 6), 3, (0, 1, 2), None),
    ],
)
def test_within_channel(implementation, shape, size, axis, before):
    check_lrn(implementation, oracle.random(shape), size, alpha=4.0, axis=axis, before=before)


@pytest.mark.parametrize("seed", range(12))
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


@pytest.mark.parametrize("module", [conv, xla], ids=["conv", "xla"])
@pytest.mark.parametrize("reaches", [[(2, 2)], [(3, 1)], [(9, 10)], [(1, 1), (0, 1)]], ids=str)
def test_the_forms_for_accelerators(module, reaches):
    x, g = oracle.random((2, 3, 21, 4)), oracle.random((2, 3, 21, 4), seed=1)
    x[0, 0, 0, 0], x[1, 1, 3:] = np.nan, 0
    windows = tuple(Window(axis, *reach) for axis, reach in enumerate(reaches, -2))
    op, target = LRN(windows, 0.7, 0.75, 0.0), Target("cuda")

    @jax.jit
    def run(x, g):
        y, saved = module.forward(op, x, save=True, target=target)
        dx = [module.backward(op, x, r, g, wrt=frozenset(), target=target)[1] for r in (saved, ())]
        return y, *saved, *dx

    size, before = [w.size for w in windows], [w.before for w in windows]
    kwargs = {"before": before, "alpha": 0.7, "k": 0, "axis": op.axes, "reduction": "sum"}
    y, scale, dx = oracle.lrn_all(x, g, size, **kwargs)
    for actual, expected in zip(run(x, g), (y, scale, dx, dx), strict=True):
        oracle.assert_close(actual, expected)


@pytest.mark.parametrize(("size", "axis"), [(5, 1), (19, 1), (3, (0, 1))], ids=str)
@pytest.mark.parametrize(("k", "beta"), [(1, 0.75), (0, 0.75), (1, 0.9)])
def test_the_gradient_at_every_magnitude(implementation, size, axis, k, beta):
    """`g * x * scale**(-beta - 1)` is out of float32's range in most of these, but `dx` is not."""
    kwargs = {"size": size, "alpha": 1, "beta": beta, "k": k, "axis": axis}
    grad = jax.jit(
        functools.partial(lrnjax.local_response_norm_grad, implementation=implementation, **kwargs)
    )
    for x_size, g_size in [(1e16, 1), (1e18, 1e3), (1e8, 1e-17), (1e-16, 1), (1, 1e12)]:
        x, g = x_size * oracle.random((24, 128)), g_size * oracle.random((24, 128), seed=1)
        with skip_if_refused(implementation, lrnjax.local_response_norm, x, **kwargs):
            oracle.assert_close(grad(x, g), oracle.lrn_grad(x, g, **kwargs))


@pytest.mark.parametrize(("x_size", "alpha", "beta"), [(4e-9, 1e-4, 2), (1e11, 1, 2), (1e-5, 1, 4)])
def test_y_where_the_power_alone_is_out_of_range(implementation, x_size, alpha, beta):
    x = np.float32(x_size) * np.tile(np.float32([1, 0, -2, 3]), (8, 32))
    kwargs = {"alpha": alpha, "beta": beta, "k": 0}
    y = lrnjax.local_response_norm(x, implementation=implementation, **kwargs)
    oracle.assert_close(y, oracle.lrn(x, **kwargs))


def test_defaults():
    x = 100 * oracle.random((4, 12))
    expected = oracle.lrn_all(x, x, 5, alpha=1e-4, beta=0.75, k=1, axis=-1, reduction="mean")
    oracle.assert_close(lrnjax.local_response_norm(x), expected[0])
    oracle.assert_close(lrnjax.local_response_norm_grad(x, x), expected[2])


def test_grad_reads_the_scale_it_is_given(implementation):
    x, g = oracle.random((8, 128)), oracle.random((8, 128), seed=1)
    grad = functools.partial(lrnjax.local_response_norm_grad, implementation=implementation)
    other = oracle.lrn_scale(x, alpha=2.0, k=7.0)
    oracle.assert_close(grad(x, g, alpha=2.0, scale=other), oracle.lrn_grad(x, g, alpha=2.0, k=7.0))
    oracle.assert_close(grad(x, g, alpha=2.0), oracle.lrn_grad(x, g, alpha=2.0))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("return_scale", [False, True])
@pytest.mark.parametrize("cache_scale", [False, True])
def test_residuals(implementation, cache_scale, return_scale, traced):
    x = jnp.ones((8, 128), jnp.bfloat16)

    def f(x, alpha):
        return lrnjax.local_response_norm(
            x,
            alpha=alpha if traced else 1.0,
            cache_scale=cache_scale,
            return_scale=return_scale,
            implementation=implementation,
        )

    pullback = jax.eval_shape(lambda x: jax.vjp(f, x, 1.0)[1], x)
    kept = sorted(v.dtype.name for v in jax.tree.leaves(pullback) if v.size > 1)
    assert kept == (["bfloat16", "float32"] if cache_scale else ["bfloat16"])


@pytest.mark.parametrize("cache_scale", [False, True])
@pytest.mark.parametrize("axis", [1, (0, 2)])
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

    with skip_if_refused(
        implementation, lrnjax.local_response_norm, x, 4, axis=axis, k=jnp.array(1.5)
    ):
        grads = jax.jit(jax.grad(loss))(point)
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
