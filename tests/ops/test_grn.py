"""`global_response_norm`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import _cpu
from tests import oracle
from tests.support import jit_quickly

SHAPE = (2, 5, 3, 4)


@pytest.fixture(params=["xla", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("needs_native")
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param


def expected_step(x, gamma, beta, g, mask=None, **kwargs):
    y, gradients = oracle.grn_step(x, g, gamma, beta, mask=mask, **kwargs)
    return y, gradients["x"], gradients["gamma"], gradients["beta"]


def step(x, gamma, beta, g, mask=None, **kwargs):
    f = functools.partial(lrnjax.global_response_norm, mask=mask, **kwargs)
    y, pullback = jax.vjp(f, x, gamma, beta)
    return y, *pullback(g)


def arguments(shape=SHAPE, axis=-1, dtype=np.float32):
    """x, gamma, beta and a cotangent that leans so that no parameter's gradient cancels."""
    x = oracle.random(shape) * (0.5 + abs(oracle.random(shape[-1:], seed=3)))
    g = oracle.random(shape, seed=2) + x / 2 + 0.5
    gamma, beta = oracle.random((2, shape[axis]), dtype, seed=1)
    return [x.astype(dtype), gamma, beta, g.astype(dtype)]


def random_mask(shape):
    return oracle.random(shape, seed=4) > -0.5


def check(implementation, *arrays, **kwargs):
    actual = jit_quickly(functools.partial(step, implementation=implementation, **kwargs))(*arrays)
    assert actual[0].dtype == arrays[0].dtype
    for ours, expected in zip(actual, expected_step(*arrays, **kwargs), strict=True):
        oracle.assert_close(ours, expected)
    return actual


@pytest.mark.parametrize(
    ("shape", "kwargs"),
    [
        (SHAPE, {"axis": 1, "epsilon": 2}),
        (SHAPE, {"spatial_axes": 2}),
        ((5, 3, 4), {"spatial_axes": (1, 0)}),
        ((3, 7), {"spatial_axes": ()}),
    ],
)
@pytest.mark.usefixtures("no_redo")
def test_values_and_every_gradient(backend, shape, kwargs):
    check(backend, *arguments(shape, kwargs.get("axis", -1)), **kwargs)


def test_axes_that_the_kernel_lacks(needs_native):
    for arrays, kwargs, reason in [
        (arguments(), {"spatial_axes": 1}, "batch axes first"),
        (arguments(axis=2), {"axis": 2}, "before or after all of space"),
        ([*arguments(), random_mask((3, 4))], {}, "one mask for all channels"),
    ]:
        check(None, *arrays, **kwargs)
        with pytest.raises(ValueError, match=reason), jax.default_device(jax.devices("cpu")[0]):
            step(*arrays, implementation="native", **kwargs)


@pytest.mark.parametrize(
    ("shape", "axis", "kernel"),
    [
        ((2, 31, 32), -1, True),
        ((2, 32, 31), -1, False),
        ((2, 31, 32), 1, True),
        ((2, 32, 31), 1, False),
    ],
)
def test_the_default_leaves_short_runs_to_xla(needs_native, shape, axis, kernel):
    f = jit_quickly(functools.partial(lrnjax.global_response_norm, axis=axis, spatial_axes=-axis))
    lowered = f.trace(*arguments(shape, axis)[:3]).lower(lowering_platforms=("cpu",))
    assert ("grn_forward" in lowered.as_text()) == kernel


# Ragged packs, several levels of a sum, and images that threads share or take whole.
@pytest.mark.parametrize("isa", _cpu.instruction_sets())
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "masked"),
    [
        ((1, 23, 29, 203), -1, np.float32, True),
        ((1, 21, 83, 79), 1, np.float32, True),
        ((4, 13, 11, 131), -1, jnp.bfloat16, False),
        ((4, 70, 7, 7), 1, np.float16, False),
        ((3, 5, 7, 37), -1, np.float64, False),
        ((3, 9, 11, 5), 1, np.float64, True),
    ],
)
def test_each_instruction_set(monkeypatch, isa, shape, axis, dtype, masked):
    monkeypatch.setenv("LRNJAX_ISA", isa)
    masks = [random_mask(shape).take([0], axis)] if masked else []
    with jax.enable_x64(dtype == np.float64), jax.default_device(jax.devices("cpu")[0]):
        check("native", *arguments(shape, axis, dtype), *masks, axis=axis)


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.usefixtures("no_redo")
def test_sums_over_a_million_positions(backend, axis):
    x = np.moveaxis(np.full((2**20 + 1, 2), [1.1, 3.7], np.float32), -1, axis)
    check(backend, x, *arguments((2,))[1:3], x, axis=axis, spatial_axes=axis + 1)


@pytest.mark.parametrize("implementation", ["xla", "plain"])
def test_norms_whose_sum_overflows(implementation):
    x = np.full((1, 8, 8, 32), 2e36, np.float32)
    f = functools.partial(lrnjax.global_response_norm, implementation=implementation)
    oracle.assert_close(jit_quickly(f)(x, 1.0, 0.0), 2 * np.float64(x))


@pytest.mark.usefixtures("no_redo")
def test_squares_beyond_float16(backend):
    x, gamma, beta, g = arguments(dtype=np.float16)
    check(backend, x * 300, gamma.astype(np.float32), beta, g)


@pytest.mark.parametrize("epsilon", [1e-6, 0])
def test_a_dead_channel_and_a_dead_image(backend, epsilon):
    x, gamma, beta, g = arguments()
    x[0] = x[..., 1] = 0
    y, dx, *others = jit_quickly(functools.partial(step, implementation=backend, epsilon=epsilon))(
        x, gamma, beta, g
    )
    assert all(np.isfinite(v).all() for v in (y, dx, *others))
    np.testing.assert_array_equal(dx[x == 0], g[x == 0])  # from the residual connection alone


@pytest.mark.parametrize("shape", [(3, 1), ()])
def test_a_mask_broadcasts(backend, shape):
    check(backend, *arguments(), random_mask(shape))


@pytest.mark.parametrize(
    ("name", "axis"), [("native", -1), ("native", 1), ("xla", 1), ("plain", -1)]
)
def test_masked_padding_changes_nothing_whatever_it_holds(request, name, axis):
    if name == "native":
        request.getfixturevalue("needs_native")
    x, gamma, beta, g = arguments(axis=axis)
    padding = [(0, 0), (0, 0), (1, 1), (0, 0)]
    padded = np.pad(x, padding, constant_values=(np.nan, np.inf))
    mask = np.isfinite(padded).take([0], axis)
    with jax.default_device(jax.devices("cpu")[0]):
        run = jit_quickly(functools.partial(step, implementation=name, axis=axis))
        y, dx, *others = run(padded, gamma, beta, np.pad(g, padding), mask)
    assert not dx[:, :, ::4].any()
    actual = y[:, :, 1:-1], dx[:, :, 1:-1], *others
    for ours, expected in zip(actual, expected_step(x, gamma, beta, g, axis=axis), strict=True):
        oracle.assert_close(ours, expected)


@pytest.mark.parametrize(
    ("backend", "in_axes"),
    [
        ("native", (0, None, None, 0, None)),
        *((b, (None, 0, 0, None, 0)) for b in ("native", "xla")),
    ],
    indirect=["backend"],
)
@pytest.mark.usefixtures("no_redo")
def test_vmap_with_a_mask(backend, in_axes):
    examples = [[*arguments(), random_mask((5, 3, 1))]]
    changed = zip(examples[0], in_axes, strict=True)
    examples.append([v if axis is None else v[::-1] for v, axis in changed])
    arrays = [
        a if i is None else np.stack([a, b]) for a, b, i in zip(*examples, in_axes, strict=True)
    ]
    actual = jit_quickly(jax.vmap(functools.partial(step, implementation=backend), in_axes))(
        *arrays
    )
    for i, example in enumerate(examples):
        for ours, expected in zip(actual, expected_step(*example), strict=True):
            oracle.assert_close(ours[i], expected)


@pytest.mark.parametrize(
    ("spec", "mask_shape"), [(jax.P("a"), (2, 5, 3, 1)), (jax.P(None, None, None, "a"), (5, 1, 1))]
)
def test_a_mask_is_split_as_x_is(spec, mask_shape):
    x, gamma, beta, g = arguments()
    mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        split_x, split_g = jax.device_put((x, g), spec)
        actual = jit_quickly(step)(split_x, gamma, beta, split_g, random_mask(mask_shape))
    expected = expected_step(x, gamma, beta, g, random_mask(mask_shape))
    for ours, theirs in zip(actual, expected, strict=True):
        oracle.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (np.ones((2, 5, 3, 1), np.float32), TypeError, "mask must have dtype bool.* got float32"),
        (np.ones((2, 5, 3), bool), ValueError, r"mask must broadcast .*4\), got \(2, 5, 3\)"),
        (np.ones((1, *SHAPE), bool), ValueError, "mask must broadcast"),
        ("all", TypeError, "mask must be an array"),
    ],
)
def test_a_bad_mask_is_named(mask, error, message):
    with pytest.raises(error, match=message):
        lrnjax.global_response_norm(*arguments()[:3], mask=mask)


def test_a_checkpoints_shapes_and_scalars():
    x, gamma, _, _ = arguments()
    y = lrnjax.global_response_norm(x, gamma.reshape(1, 1, 1, 4), 0.5)
    oracle.assert_close(y, oracle.grn(x, gamma, [0.5]))


@pytest.mark.parametrize(
    ("shape", "axis", "advice"),
    [
        ((5, 3, 4), -1, "(0, 1) for one image, such as vmap gives, or spatial_axes=(1,) for a"),
        ((5, 4, 3), 1, "(0, 2) for one image, such as vmap gives, or spatial_axes=(2,) for a"),
        ((4, 5, 3), 0, "(1, 2) for one image, such as vmap gives."),
        ((5, 4), 1, "(0,) for one sequence, such as vmap gives, or spatial_axes=() for a"),
        ((4,), 0, "() for one vector"),
    ],
)
def test_spatial_axes_are_required_below_rank_4(shape, axis, advice):
    with pytest.raises(ValueError, match=re.escape(f"{shape}. Pass spatial_axes={advice}")):
        lrnjax.global_response_norm(np.ones(shape), 1.0, 0.0, axis=axis)
