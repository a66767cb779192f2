"""The gradients of alpha, beta, k and the weights, which the CPU's backward kernel sums itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import _cpu
from lrnjax._core.op import Target
from lrnjax._math.stencil import Window
from lrnjax._ops.lrn import native
from lrnjax._ops.lrn.divisive import make_divisive_op
from lrnjax._ops.lrn.op import LRN
from tests import oracle
from tests.support import jit_quickly

pytestmark = pytest.mark.usefixtures("needs_native")
lrn = functools.partial(lrnjax.local_response_norm, implementation="native")
CPU = Target("cpu")


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def on_each_instruction_set(monkeypatch, f, *args):
    """The results of `f`, which calls the kernels directly, from one compiled program."""

    def calls(*args):
        for name in _cpu.instruction_sets():
            monkeypatch.setenv("LRNJAX_ISA", name)
            yield f(*args)

    return jax.device_get(jit_quickly(lambda *args: list(calls(*args)))(*args))


def inputs(shape):
    """x, and a cotangent that leans towards it, so that the sums do not cancel."""
    x = oracle.random(shape)
    return x, oracle.random(shape, seed=1) + np.sign(x)


@pytest.mark.parametrize(
    ("shape", "axis", "sizes", "beta"),
    [
        pytest.param((901, 96), (1,), (5,), 0.6, id="a table of masks"),
        pytest.param((9, 9001), (1,), (4,), 0.75, id="a long last axis"),
        pytest.param((25001, 3), (1,), (3,), 0.5, id="several pixels in a vector"),
        pytest.param((3, 200, 121), (1,), (2,), 1.7, id="strided"),
        pytest.param((1, 12, 7001), (1,), (5,), 0.6, id="columns, the last one ragged"),
        pytest.param((2, 4, 10240), (1,), (9,), 0.0, id="columns, shorter than the window"),
        pytest.param((6, 113, 111), (1, 2), (3, 3), 0.6, id="large maps"),
        pytest.param((400, 13, 13), (1, 2), (5, 5), 0.5, id="small maps"),
        pytest.param((2, 30, 31, 40), (1, 2), (3, 4), -0.4, id="two axes, channels last"),
        pytest.param((30, 9, 31, 9), (0, 2), (3, 2), 0.6, id="two axes apart"),
    ],
)
def test_every_tiling(monkeypatch, shape, axis, sizes, beta):
    x, g = inputs(shape)
    weights = np.abs(oracle.random(sizes, seed=2))
    windows = [Window(a - x.ndim, (n - 1) // 2, n // 2) for a, n in zip(axis, sizes, strict=True)]
    weighted = LRN(tuple(windows), 1.0, beta, 1.5, weights)
    box = dataclasses.replace(weighted, a=0.7, weights=None)

    def run(x, g):
        y, saved = native.forward(weighted, x, save=True, target=CPU)
        backward = functools.partial(native.backward, target=CPU)
        return (
            y,
            backward(weighted, x, saved, g, wrt=frozenset(["weights", "beta", "k"])),
            backward(box, x, (), g, wrt=frozenset(["a", "beta", "k"])),
        )

    expected_y, of_weighted = oracle.divisive_step(x, g, weights, beta, 1.5, axis)
    of_box = oracle.divisive_step(x, g, np.full(sizes, 0.7), beta, 1.5, axis)[1]
    of_box["a"] = of_box["weights"].sum()
    for y, *gradients in on_each_instruction_set(monkeypatch, run, x, g):
        oracle.assert_close(y, expected_y)
        for (dop, dx), expected in zip(gradients, (of_weighted, of_box), strict=True):
            assert len(dop) == 3
            for name, grad in (dop | {"x": dx}).items():
                oracle.assert_close(grad, expected[name])


@pytest.mark.parametrize(("shape", "axis"), [((6000, 96), 1), ((150, 4000), 0)])
def test_a_product_that_overflows_late_in_a_task(monkeypatch, shape, axis):
    """The kernel goes back to its last check, and carries on in the safe order."""
    x, g = inputs(shape)
    g[-9:, -9:] *= 1e30
    op = make_divisive_op(x, np.ones(5), 0.75, 1.0, axis, "zeros")
    op = dataclasses.replace(op, weights=None)
    expected = oracle.lrn_grad(x, g, alpha=5, axis=axis)
    run = functools.partial(native.backward, op, wrt=frozenset(), target=CPU)
    for _, dx in on_each_instruction_set(monkeypatch, run, x, (), g):
        for part in (np.s_[:-11], np.s_[:, :-11], np.s_[-11:, -11:]):
            oracle.assert_close(dx[part], expected[part])


def test_long_sums_are_accurate_and_repeat():
    """Every copy of a row adds the same terms, which is the worst case for a float32 sum."""
    (row, cotangent), copies = inputs((1, 64)), 2**17
    point = {"weights": np.float32([0.5, 1, 2]), "beta": 0.6, "k": 1.5}
    x, g = np.tile(row, (copies, 1)), np.tile(cotangent, (copies, 1))

    @jax.jit
    def grads(point, x, g):
        f = functools.partial(lrnjax.divisive_norm, x, implementation="native")
        return jax.vjp(lambda point: f(**point), point)[1](g)[0]

    first, second = (jax.device_get(grads(point, x, g)) for _ in range(2))
    expected = oracle.divisive_step(row, cotangent, axis=1, **point)[1]
    for name in point:
        oracle.assert_close(first[name], copies * expected[name])
        np.testing.assert_array_equal(first[name], second[name])


def test_each_example_has_its_own_parameters_and_gradients():
    x, g = inputs((3, 300, 77))
    weights, betas = np.abs(oracle.random((3, 4), seed=2)), np.float32([0.5, 0.6, 0.75])

    def grads(x, g, weights, beta):
        f = functools.partial(lrnjax.divisive_norm, x, implementation="native")
        return jax.vjp(lambda w, beta: f(w, beta=beta), weights, beta)[1](g)

    dweights, dbeta = jax.jit(jax.vmap(grads))(x, g, weights, betas)
    for i in range(3):
        expected = oracle.divisive_step(x[i], g[i], weights[i], float(betas[i]), 1.0, 1)[1]
        oracle.assert_close(np.asarray(dweights)[i], expected["weights"])
        oracle.assert_close(np.asarray(dbeta)[i], expected["beta"])


def test_alpha_can_leave_zero():
    x, g = inputs((4, 9))
    dalpha = jax.grad(lambda alpha: (lrn(x, 3, alpha=alpha, k=2, reduction="sum") * g).sum())(0.0)
    oracle.assert_close(
        dalpha, oracle.divisive_step(x, g, np.zeros(3), 0.75, 2, 1)[1]["weights"].sum()
    )


@pytest.mark.parametrize("cache_scale", [False, True])
def test_no_pass_but_the_kernel(cache_scale):
    def grads(x, g, *constants):
        def f(x, alpha, beta, k):
            return lrn(x, alpha=alpha, beta=beta, k=k, cache_scale=cache_scale)

        return jax.vjp(f, x, *constants)[1](g)

    x = jnp.ones((64, 96))
    text = jax.jit(grads).lower(x, x, 1.0, 0.6, 1.0).as_text()
    assert text.count("custom_call @lrnjax_native") == 1 + cache_scale
    assert "reduce" not in text
