"""Bad arguments raise at trace time, and say which, what was expected and what came."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lrnjax

X = np.ones((2, 3, 4), np.float32)
GOOD = {
    lrnjax.local_response_norm: {},
    lrnjax.local_response_norm_grad: {"g": X},
    lrnjax.l2_normalize: {},
    lrnjax.divisive_norm: {"weights": np.ones(3)},
    lrnjax.global_response_norm: {"gamma": np.ones(4), "beta": np.ones(4), "spatial_axes": 1},
    lrnjax.choose_implementation: {},
    lrnjax.local_response_norm_pool: {"window_shape": (2,)},
    lrnjax.generalized_divisive_norm: {"gamma": np.ones((4, 4)), "beta": np.ones(4)},
    lrnjax.local_contrast_norm: {"size": 3, "axis": 1},
}
LRN, GRAD, L2, DIVISIVE, GRN, CHOOSE, POOL, GDN, LCN = GOOD


def assert_refused(f, kwargs, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: f(**{"x": X} | GOOD[f] | kwargs))


@pytest.mark.parametrize("f", GOOD)
def test_every_function_checks_x_and_axis(f):
    assert_refused(f, {"x": np.ma.array(X, mask=X > 0)}, TypeError, "x must not be a masked array")
    assert_refused(f, {"axis": 3}, ValueError, "axis must be from -3 to 2 for an input of rank 3")
    assert_refused(f, {"axis": 1.0}, TypeError, "axis must be an integer, got 1.0")


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"x": 1.0}, ValueError, "x must have at least one axis, got a scalar"),
        ({"x": None}, TypeError, "x must be an array, got NoneType"),
        ({"x": "text"}, TypeError, "x must be an array, got str"),
        ({"x": [2**40, 1]}, TypeError, "got list, which does not convert: Python integer 10995"),
        ({"x": X.astype(np.complex64)}, TypeError, "an integer type or bool, got complex64"),
        ({"axis": None}, TypeError, "axis must be an integer, got None"),
        ({"size": 0}, ValueError, "size must be at least 1, got 0"),
        ({"size": 2.5}, TypeError, "size must be an integer, got 2.5"),
        ({"size": True}, TypeError, "size must be an integer, got True"),
        ({"size": (3, 3)}, ValueError, "size must be an int, or 1 of them to match axis, got (3,"),
        ({"size": 2**64}, ValueError, "size must fit in 64 bits, got 18446744073709551616"),
        ({"before": 5}, ValueError, "before must be less than size, which is 5, got 5"),
        ({"before": -1}, ValueError, "before must be at least 0, got -1"),
        ({"axis": ()}, ValueError, "axis must name at least one axis, got ()"),
        ({"axis": (2, -1)}, ValueError, "axis must not repeat an axis, got (2, -1)"),
        ({"alpha": -1}, ValueError, "alpha must be at least 0, got -1.0"),
        ({"alpha": 1e39}, ValueError, "alpha must be finite in float32, got 1e+39"),
        ({"alpha": 10**400}, ValueError, "alpha must be finite, got inf"),
        ({"alpha": np.ones(4)}, TypeError, "alpha must be a real scalar, got an array of shape"),
        ({"beta": np.nan}, ValueError, "beta must be finite, got nan"),
        ({"beta": "1"}, TypeError, "beta must be a real scalar, got '1'"),
        ({"size": np.ma.array(3, mask=True)}, TypeError, "size must not be a masked array"),
        ({"k": np.ma.masked}, TypeError, "k must not be a masked array"),
        ({"k": 1j}, TypeError, "k must be a real scalar, got 1j"),
        ({"k": jnp.float32(-2)}, ValueError, "k must be at least 0, got -2.0"),
        ({"alpha": 0, "k": 0}, ValueError, "alpha and k must not both be 0"),
        ({"reduction": "max"}, ValueError, "reduction must be one of 'mean', 'sum', got 'max'"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of None, 'native'"),
    ],
)
def test_lrn_and_its_backward_pass(kwargs, error, message):
    assert_refused(LRN, kwargs, error, message)
    assert_refused(GRAD, kwargs, error, message)


@pytest.mark.parametrize(
    ("f", "kwargs", "error", "message"),
    [
        (LRN, {"cache_scale": 1}, TypeError, "cache_scale must be a static True or False, got 1"),
        (GRAD, {"g": X[0]}, ValueError, "g must have shape (2, 3, 4), got (3, 4)"),
        (GRAD, {"scale": X[:1]}, ValueError, "scale must have shape (2, 3, 4), got (1, 3, 4)"),
        (L2, {"epsilon": -1}, ValueError, "epsilon must be at least 0, got -1.0"),
        (
            DIVISIVE,
            {"weights": [1, -2]},
            ValueError,
            "weights must be finite and at least 0, got -2",
        ),
        (L2, {"epsilon": 1e300}, ValueError, "epsilon must be finite in float32, got 1e+300"),
        (GRN, {"epsilon": 1e300}, ValueError, "epsilon must be finite in float32, got 1e+300"),
        (DIVISIVE, {"weights": [np.inf]}, ValueError, "weights must be finite"),
        (DIVISIVE, {"weights": X[0]}, ValueError, "for each in axis=-1, got shape (3, 4)"),
        (DIVISIVE, {"weights": []}, ValueError, "weights must have one non-empty axis"),
        (
            GRN,
            {"gamma": np.ones(3)},
            ValueError,
            "gamma must have shape (4,), one for each channel",
        ),
        (GRN, {"spatial_axes": (1, 2)}, ValueError, "spatial_axes must not include axis=-1"),
        (CHOOSE, {"platform": "gpu"}, ValueError, "platform must be one of None, 'cpu', 'cuda'"),
        (CHOOSE, {"function": "lrn"}, ValueError, "function must be one of"),
    ],
)
def test_each_functions_own(f, kwargs, error, message):
    assert_refused(f, kwargs, error, message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("size", 3, "size must be a static integer, got a traced"),
        ("alpha", np.ones(2), "alpha must be a real scalar, got a traced"),
        ("return_scale", True, "return_scale must be a static True or False, got a traced"),
    ],
)
def test_traced_arguments(name, value, message):
    with pytest.raises(TypeError, match=message):
        jax.jit(lambda v: LRN(X, **{name: v}))(value)


def test_a_mutable_ref_is_refused_with_the_cure():
    with pytest.raises(TypeError, match=re.escape("got a mutable ref: read it with x[...]")):
        jax.jit(lambda x: LRN(jax.new_ref(x)))(X)


@pytest.mark.parametrize("f", [LRN, GRAD, DIVISIVE, GRN, POOL, GDN])
def test_jax_arrays_and_nnx_params_need_no_implicit_transfer(f):
    scalars = {} if f in (GRN, GDN) else {"beta": 0.6, "k": 2.0}
    scalars |= {"alpha": 3.0} if f in (LRN, GRAD, POOL) else {}
    scalars |= {"bias": np.ones(4)} if f is POOL else {}
    given = {"x": X} | GOOD[f] | scalars
    arrays = {n: jnp.float32(v) for n, v in given.items() if isinstance(v, float | np.ndarray)}
    params = {name: nnx.Param(v) for name, v in arrays.items()}
    with jax.transfer_guard("disallow"):
        results = f(**given | arrays), f(**given | params)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], f(**given), rtol=3e-6)
