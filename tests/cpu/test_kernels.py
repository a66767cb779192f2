"""The CPU kernels' own paths: instruction sets, tilings, conversions, threads and memory."""

import concurrent.futures
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import _cpu as native
from tests import oracle
from tests.support import check_l2, check_lrn

pytestmark = pytest.mark.usefixtures("on_cpu")
lrn = functools.partial(lrnjax.local_response_norm, implementation="native")


def test_the_instruction_set_can_be_forced(isa):
    assert f'isa = "{isa}"' in jax.jit(lrn).lower(jnp.ones(8)).as_text()


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("LRNJAX_ISA", "mmx")
    with pytest.raises(ValueError, match="LRNJAX_ISA must be one of .*'baseline', got 'mmx'"):
        lrn(jnp.ones(77))


@pytest.mark.skipif(not os.path.exists("/proc/cpuinfo"), reason="reads Linux's list of features")
def test_every_instruction_set_of_the_processor_is_offered():
    with open("/proc/cpuinfo") as info:
        flags = set(info.read().split())
    needs = {"avx512": {"avx512f", "avx512dq", "avx512bw", "avx512vl"}, "avx2": {"avx2", "fma"}}
    assert native.instruction_sets() == [*(k for k, v in needs.items() if v <= flags), "baseline"]


@pytest.mark.parametrize(
    ("shape", "axis", "size", "before"),
    [
        pytest.param((900, 96), 1, 5, None, id="unrolled, with a table of masks"),
        pytest.param((9, 9001), 1, 5, None, id="a long last axis"),
        pytest.param((30000, 3), 1, 3, None, id="several pixels in a vector"),
        pytest.param((3, 200, 121), 1, 2, 0, id="strided"),
        pytest.param((3, 200, 121), 1, 2, 1, id="strided, leaning back"),
        pytest.param((80, 111, 9), 1, 6, 1, id="any reach"),
        pytest.param((1, 6, 17001), 1, 5, None, id="columns, unrolled"),
        pytest.param((2, 7, 20011), 1, 6, 4, id="columns, any reach"),
        pytest.param((7, 113, 111), (1, 2), 3, None, id="box on large maps"),
        pytest.param((90, 29, 29), (1, 2), 3, None, id="box on small maps"),
        pytest.param((2, 30, 31, 40), (1, 2), 3, None, id="box, channels last"),
        pytest.param((30, 9, 31, 10), (0, 2), (5, 2), (1, 1), id="box on axes apart"),
    ],
)
def test_every_tiling(isa, shape, axis, size, before):
    check_lrn("native", oracle.random(shape), size, alpha=3.0, axis=axis, before=before)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((2, 3, 9001), id="tasks share a slab"),
        pytest.param((1, 300, 301), id="sums in parts"),
    ],
)
def test_every_tiling_of_l2(isa, shape):
    x = oracle.random(shape)
    x[0, :, ::7] *= 1e30
    y, _ = check_l2("native", x, axis=1)
    oracle.assert_each_close(y, oracle.l2(x, axis=1))


@pytest.mark.parametrize(("shape", "axis"), [((3000, 32), 1), ((2, 32, 1500), 1)])
def test_a_product_that_overflows_in_the_gradient_by_sums(isa, shape, axis):
    """The gradient is finite, so the kernel must notice, and go on by taps."""
    x, g = oracle.random(shape), oracle.random(shape, seed=1)
    g.flat[[100, g.size // 3, -9]] = 1e30
    kwargs = {"size": 5, "alpha": 3.0, "axis": axis}
    dx = lrnjax.local_response_norm_grad(x, g, implementation="native", **kwargs)
    terms = oracle.dx_terms(oracle.lrn_step, x, g, **kwargs)
    oracle.assert_each_close(dx, oracle.lrn_grad(x, g, **kwargs), terms=terms)


@pytest.mark.parametrize("beta", [0.6, 1.0, -0.875, 1.9])
def test_a_general_power_at_every_magnitude(isa, beta):
    """Within a table's reach or beyond it, an element's bits do not depend on its neighbours."""
    x = np.geomspace(1e-9, 1e9, 4096, dtype=np.float32)
    norm = functools.partial(lrn, size=1, alpha=1.0, k=0.0, beta=beta)
    y = np.asarray(norm(x))
    exact = x * np.float64(x * x) ** -np.float64(np.float32(beta))
    np.testing.assert_allclose(y, exact, rtol=1e-6)
    order = np.random.default_rng(0).permutation(len(x))
    np.testing.assert_array_equal(norm(x[order]), y[order])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("shape", [(701, 97, 1), (50, 70, 19), (1, 50, 1301)])
def test_every_dtype(isa, x64, dtype, shape):
    x = oracle.random(shape, dtype)
    check_lrn("native", x, 5, alpha=3.0, axis=1)
    check_l2("native", x, axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_random_tilings(isa, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.permutation([rng.integers(1, n) for n in (6, 40, 1500)]))
    axis = tuple(rng.permutation(3)[: rng.integers(1, 3)])
    size = int(rng.choice([2, 3, 5, 8]))
    x = oracle.random(shape, seed=seed)
    check_lrn("native", x, size, alpha=3.0, axis=axis, beta=rng.choice([0.75, 0.75, 0.4]))
    check_l2("native", x, axis=axis[0])


@pytest.mark.parametrize("beta", [0.75, 0.5, 1.0, 0.1, -0.9, 3.3, 20.0])
def test_the_power_over_all_of_float32(isa, beta):
    """With g = 1 and x = 0, the gradient is the given scale to the power -beta."""
    span = 120 / max(abs(beta), 1)
    scale = np.append(np.exp2(np.linspace(-span, span, 20001)), np.nan).astype("float32")
    x = np.zeros_like(scale)
    power = lrnjax.local_response_norm_grad(
        x, x + 1, 1, scale=scale, beta=beta, implementation="native"
    )
    expected = scale.astype(float) ** -float(np.float32(beta))
    np.testing.assert_allclose(power, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("k", [1.0, 1 / 2.25, 4.0, 2.0**-20])
def test_every_16_bit_value_is_rounded_as_float32_would_be(isa, dtype, k):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    f = functools.partial(lrn, size=1, alpha=0, beta=0.5, k=k)
    with np.errstate(all="ignore"):
        expected = np.asarray(f(x.astype(np.float32))).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(np.asarray(f(x), np.float32), expected)


@pytest.mark.parametrize("last_weight", [1, 3], ids=["equal", "the last differs"])
def test_groups_are_merged_only_if_their_parameters_are_equal(last_weight):
    x, weights = oracle.random((50, 3, 20)), np.ones((50, 3), np.float32)
    weights[-1, -1] = last_weight
    y = jax.vmap(functools.partial(lrnjax.divisive_norm, implementation="native"))(x, weights)
    oracle.assert_close(y, np.stack([oracle.divisive(*a) for a in zip(x, weights, strict=True)]))


def test_many_calls_at_once_finish():
    """More calls than XLA's pool has threads: from Python threads, devices and one program."""
    x = oracle.random((4, 300, 128))
    f = functools.partial(lrn, axis=1)
    program = jax.jit(lambda x: [f(x, alpha=alpha) for alpha in range(1, 9)])
    copies = [jax.device_put(x, device) for device in jax.devices("cpu")]
    expected = oracle.lrn(x, axis=1, alpha=8)
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for y in pool.map(lambda x: np.asarray(program(x)[-1]), copies * 6, timeout=600):
            oracle.assert_close(y, expected)


@pytest.mark.parametrize("axis", [1, 3, (2, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_temporary(axis, dtype):
    x, scale = (jax.ShapeDtypeStruct((8, 32, 32, 32), d) for d in (dtype, "float32"))
    grad = functools.partial(lrnjax.local_response_norm_grad, axis=axis, implementation="native")
    l2 = functools.partial(lrnjax.l2_normalize, axis=axis, implementation="native")
    for f, args in [
        (functools.partial(lrn, axis=axis), [x]),
        (functools.partial(lrn, axis=axis, return_scale=True), [x]),
        (grad, [x, x]),
        (lambda x, g, scale: grad(x, g, scale=scale), [x, x, scale]),
        (
            lambda x, g: jax.vjp(functools.partial(lrn, axis=axis, cache_scale=False), x)[1](g),
            [x, x],
        ),
        (l2, [x]),
    ]:
        assert jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes < 1024
