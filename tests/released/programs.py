"""The programs that are exported with the `lrnjax_native` call. Only `record.py` runs these.

Each function takes a maker of random arrays, and gives each program with its arguments, by name.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import lrnjax


def native(f, **settings):
    return functools.partial(f, implementation="native", **settings)


lrn = native(lrnjax.local_response_norm, alpha=2.0)
l2 = native(lrnjax.l2_normalize)


def step(f, **settings):
    """y and the gradient of every argument."""

    def run(*args):
        y, pullback = jax.vjp(functools.partial(f, **settings), *args)
        return y, *pullback(jnp.flip(args[0] if y.shape == args[0].shape else y))

    return run


def format1(random):
    """Each mode of the one entry that this format has."""
    x, alphas = random(2, 3, 4, 19), np.float32([0.5, 3.0])
    return {
        "lrn_forward": (lambda x: [lrn(x)], x),
        "lrn_saving": (lambda x: lrn(x, 4, beta=0.6, return_scale=True), x),
        "lrn_cached": (step(lrn), x),
        "lrn_recomputing": (step(lrn, cache_scale=False, size=4, before=2, beta=0.6), x),
        "lrn_channels_first": (step(lrn, size=3, axis=1), x),
        "lrn_two_axes": (step(lrn, size=(3, 2), axis=(1, 2)), x),
        "lrn_traced_constants": (lambda x, a: step(lrn, alpha=a[1], k=a[0])(x), x, alphas),
        "lrn_mapped_constants": (jax.vmap(lambda x, a: step(lrn, alpha=a)(x)), x, alphas),
        "lrn_bfloat16": (step(lrn), x.astype(jnp.bfloat16)),
        "lrn_float16": (step(lrn), x.astype(np.float16)),
        "lrn_float64": (step(lrn), x.astype(np.float64)),
        "l2_forward": (lambda x: [l2(x)], x),
        "l2_saving": (lambda x: l2(x, return_norm=True), x),
        "l2_backward": (step(l2), x),
        "l2_two_axes": (step(l2, axis=(1, 2), epsilon=3.0), x),
    }


def format2(random):
    """Both passes of each operator, with and without each optional operand and result."""
    x, stack = random(2, 3, 4, 5), random(2, 2, 3, 4, 5)
    return (
        _lrn_programs(x, stack, random)
        | _l2_programs(x, stack)
        | _grn_programs(x, stack, random)
        | _pool_programs(x, stack, random)
    )


def _lrn_programs(x, stack, random):
    divisive = native(lrnjax.divisive_norm)
    constants, weights = np.float32([[2, 0.6, 1.5], [3, 0.75, 1]]), abs(random(2, 3, 2))

    def learned(x, c):
        return lrn(x, 3, alpha=c[0], beta=c[1], k=c[2])

    def all_learned(x, weights, c):
        return divisive(x, weights, beta=c[1], k=c[2], axis=(2, 1))

    return {
        "lrn_forward": (lambda x: [lrn(x)], x),
        "lrn_cached": (step(lrn), x),
        "lrn_recomputing": (step(lrn, cache_scale=False, size=4, before=2, beta=0.6, axis=1), x),
        "lrn_two_axes_bfloat16": (step(lrn, size=(3, 2), axis=(1, 2)), x.astype(jnp.bfloat16)),
        "lrn_wider_than_its_axis_float16": (step(lrn, size=41), x.astype(np.float16)),
        "lrn_size_1_float64": (step(lrn, size=1), x.astype(np.float64)),
        "lrn_learned": (step(learned), x, constants[0]),
        "lrn_mapped": (jax.vmap(step(lrn)), stack),
        "lrn_mapped_constants": (jax.vmap(step(learned)), stack, constants),
        "lrn_weights": (step(divisive, padding="reflect"), x, weights[0, :, 0]),
        "lrn_weights_wider_than_their_axis": (step(divisive, axis=1), x, abs(random(9))),
        "lrn_mapped_weights": (jax.vmap(step(all_learned)), stack, weights, constants),
        "lrn_mapped_twice": (
            jax.vmap(jax.vmap(step(divisive, axis=(1, 2)), (None, 0)), (0, None)),
            stack,
            weights,
        ),
    }


def _l2_programs(x, stack):
    return {
        "l2_forward": (lambda x: [l2(x)], x),
        "l2_backward": (step(l2), x),
        "l2_two_axes_bfloat16": (step(l2, axis=(1, 2), epsilon=3.0), x.astype(jnp.bfloat16)),
        "l2_mapped_float64": (jax.vmap(step(l2, axis=1, epsilon=0.0)), stack.astype(np.float64)),
    }


def _grn_programs(x, stack, random):
    grn = native(lrnjax.global_response_norm)
    gamma, beta, mask = random(2, 5), random(2, 5), random(2, 2, 3, 4, 1) > -0.5

    def masked(x, gamma, beta, mask):
        return step(grn, mask=mask)(x, gamma, beta)

    first = x.astype(np.float16), gamma[0, :3], beta[0, :3]
    return {
        "grn_forward": (lambda *args: [grn(*args)], x, gamma[0], beta[0]),
        "grn_channels_first_float16": (step(grn, axis=1, epsilon=0.5), *first),
        "grn_masked_float64": (masked, x.astype(np.float64), gamma[0], beta[0], mask[0]),
        "grn_mapped": (jax.vmap(masked, (0, None, None, 0)), stack, gamma[0], beta[0], mask),
        "grn_mapped_parameters": (jax.vmap(step(grn)), stack, gamma, beta),
    }


def _pool_programs(x, stack, random):
    pool = native(lrnjax.local_response_norm_pool, size=3, alpha=2.0, window_shape=(2, 2))
    bias, alphas = random(2, 5), np.float32([0.5, 3.0])

    def biased(x, bias, **settings):
        return pool(x, bias=bias, relu=True, **settings)

    def with_alpha(x, bias, alpha):
        return step(biased, alpha=alpha)(x, bias)

    # Its window has over 256 elements, so the winners are int32.
    wide = step(pool, window_shape=(17, 17), padding="SAME")
    one_axis = step(pool, window_shape=(3,), strides=1, padding=[(1, 2)], size=4, beta=0.6)
    return {
        "pool_forward": (lambda x: [pool(x)], x),
        "pool_biased": (step(biased, ceil_mode=True), x, bias[0]),
        "pool_first_bfloat16": (step(biased, pool_first=True), x.astype(jnp.bfloat16), bias[0]),
        "pool_channels_first": (step(biased, axis=1, strides=(1, 3)), x, bias[0, :3]),
        "pool_one_axis_float64": (one_axis, x.astype(np.float64)),
        "pool_wide": (wide, x),
        "pool_mapped": (jax.vmap(step(biased, pool_first=True), (0, None)), stack, bias[0]),
        "pool_mapped_parameters": (jax.vmap(with_alpha), stack, bias, alphas),
    }


def format3(random):
    """Every entry once, and each mode of the new one, `pool_backward_with_constants`."""
    x, stack, bias = random(2, 3, 4, 5), random(2, 2, 3, 4, 5), random(2, 5)
    constants = np.float32([[2, 0.6, 1.5], [3, 0.75, 1]])
    with_a_zero = x.astype(np.float16)
    with_a_zero[0, 0, 0] = 0
    pool = native(lrnjax.local_response_norm_pool, size=3, alpha=2.0, window_shape=(2, 2))
    divisive = native(lrnjax.divisive_norm, padding="symmetric")
    grn = native(lrnjax.global_response_norm)

    def learned(x, c, bias=None, **settings):
        return pool(x, bias=bias, alpha=c[0], beta=c[1], k=c[2], **settings)

    c, biased = constants[0], step(learned, relu=True, ceil_mode=True)
    first = step(learned, pool_first=True, relu=True)
    return {
        "lrn_cached": (step(lrn), x),
        "lrn_symmetric_weights": (step(divisive), x, abs(random(4))),
        "l2_zero_float16": (step(l2), with_a_zero),
        "grn": (step(grn), x, *bias),
        "pool": (step(pool), x),
        "pool_learned": (step(learned), x, c),
        "pool_learned_biased": (biased, x, c, bias[0]),
        "pool_learned_first_bfloat16": (first, x.astype(jnp.bfloat16), c, bias[0]),
        "pool_learned_channels_first_float64": (step(learned, axis=1), x.astype(np.float64), c),
        "pool_learned_mapped": (jax.vmap(biased), stack, constants, bias),
    }


BY_FORMAT = {"format1": format1, "format2": format2, "format3": format3}
