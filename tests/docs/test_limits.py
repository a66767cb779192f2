"""Every row of the tables in docs/limits.md. A row without a test fails, as does the reverse."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

import lrnjax
from tests import oracle
from tests.family import QUICKLY, kernel_calls, run
from tests.oracle import assert_close

ROOT = Path(__file__).parents[2]
TESTED = set()
X, G = oracle.random((8, 128)), oracle.random((8, 128), seed=1)
NEAR_ONE = np.sign(X) * (1 + abs(X) / 4)  # so that a factor puts every element at one magnitude

lrn = lrnjax.local_response_norm


def tables():
    """The rows under each heading, as lists of cells."""
    found = {}
    for section in (ROOT / "docs/limits.md").read_text("utf-8").split("\n## ")[1:]:
        heading, *lines = section.splitlines()
        found[heading] = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")][1:]
    return found


def row(first_cell):
    TESTED.add(first_cell)
    return lambda test: test


def test_every_row_has_a_test():
    rest = {heading: rows for heading, rows in tables().items() if heading != "What has run where"}
    assert {cells[0] for rows in rest.values() for cells in rows} == TESTED


@pytest.mark.parametrize("cells", tables()["What has run where"], ids=lambda cells: cells[0])
def test_what_has_run_names_a_command_in_the_repo(cells):
    commands = re.findall(r"`([^`]+)`", cells[-1])
    assert commands
    for command in commands:
        match [word for word in command.split() if "=" not in word]:
            case [".ci/run", *steps]:
                assert all(f"check_{step}()" in (ROOT / ".ci/run").read_text() for step in steps)
            case ["python", "-m", "pytest", *paths] | ["./run", "tests", *paths]:
                assert all(list(ROOT.glob(path)) for path in paths if not path.startswith("-"))
            case ["python", "-m", module, *_]:
                assert (ROOT / module.replace(".", "/") / "__main__.py").exists()
            case [script, *_]:
                assert (ROOT / script).exists()


@pytest.fixture(params=["conv", "xla", "native"])
def on_cpu(request):
    if request.param == "native":
        request.getfixturevalue("needs_native")
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param


@pytest.fixture
def native(needs_native):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def stepper(function, **kwargs):
    """`(x, g)` to `y` and `dx` in NumPy, compiled once. `g` is all 1 by default."""

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def step(x, g):
        y, pullback = jax.vjp(functools.partial(function, **kwargs), x)
        return y, *pullback(jnp.ones_like(y) if g is None else g)

    return lambda x, g=None: jax.device_get(step(np.float32(x), g))


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_the_bound_holds_at_every_magnitude_whose_squares_fit(on_cpu, beta):
    kwargs = {"alpha": 1, "beta": float(np.float32(beta)), "k": 0}
    step = stepper(lrn, implementation=on_cpu, **kwargs)
    for magnitude in np.float32([1e-18, 1e-8, 1, 1e8, 1e16, 1e18]):
        y, _, dx = oracle.lrn_all(magnitude * NEAR_ONE, G, **kwargs)
        jax.tree.map(assert_close, step(magnitude * NEAR_ONE, G), (y, dx))


@row("The gradient's two terms cancel")
def test_cancellation(on_cpu):
    x, kwargs = 100 * abs(NEAR_ONE), {"size": 1, "alpha": 1, "beta": 0.5}
    _, scale, expected = oracle.lrn_all(x, G, **kwargs)
    error = abs(stepper(lrn, implementation=on_cpu, **kwargs)(x, G)[1] - expected).max()
    assert error < 3e-6 * abs(G * scale**-0.5).max()
    assert 1e-4 < error / abs(expected).max() < 3e-3


@row("A window of thousands of elements")
def test_a_long_window(on_cpu):
    x = np.full(4096, 1.1, np.float32)  # equal terms all round the same way
    inside = np.minimum(np.arange(4096), 2047) + 1 + np.minimum(np.arange(4096)[::-1], 2047)
    expected = np.float64(x) * (1 + inside * np.float64(x) ** 2 / 4095) ** -0.75
    y = run(functools.partial(lrn, size=4095, alpha=1, implementation=on_cpu), x)
    assert_close(y, expected, 3e-6 if on_cpu == "xla" else 2e-5)
    assert lrnjax.choose_implementation(x, 4095).name == "xla"


@row("Two maxima of the block that are equal in float32")
def test_a_tie_by_rounding(on_cpu):
    pooling = {"window_shape": (2,), "strides": 1, "implementation": on_cpu}
    step = stepper(lrnjax.local_response_norm_pool, size=1, bias=np.ones(1), alpha=0.5, **pooling)
    slope = oracle.lrn_grad([1.0], [1.0], 1, alpha=0.5).item()
    assert_close(step([[1e-9], [2e-9]])[1], [[slope], [0]])


@row("A result below 1.2e-38")
def test_a_result_that_underflows(on_cpu):
    step = stepper(lrn, alpha=1, beta=2, implementation=on_cpu)
    for magnitude, underflows in [(1e8, False), (1e10, True)]:
        x = np.float32(magnitude) * NEAR_ONE
        (y, dx), expected = step(x, G), oracle.lrn_all(x, G, alpha=1, beta=2)
        assert (abs(expected[2]).max() < 1.2e-38) == underflows
        assert_close(y, expected[0])
        assert_close(dx, expected[2] * (not underflows))


@row("A result above 3.4e38")
def test_a_result_that_overflows(on_cpu):
    kwargs = {"alpha": 1, "beta": 2, "k": 0}
    step = stepper(lrn, implementation=on_cpu, **kwargs)
    for magnitude, in_range in [(1e-9, "y dx"), (1e-10, "y"), (1e-12, "y"), (1e-14, "")]:
        x = np.float32(magnitude) * NEAR_ONE
        y, _, dx = oracle.lrn_all(x, G, **kwargs)
        for name, actual, expected in zip(("y", "dx"), step(x, G), (y, dx), strict=True):
            if name in in_range.split():
                assert_close(actual, expected)
            else:
                assert abs(expected).max() > 3.4e38 and not np.isfinite(actual).all()

    y, dx = stepper(lrn, size=3, alpha=3, beta=2, k=1e-30, implementation=on_cpu)([0, 0, 0, 0, 1])
    assert_close(y, [0, 0, 0, 0, 1])
    assert not np.isfinite(dx[:3]).any() and dx[4] == pytest.approx(-3)


@row("A scale below 1.2e-38")
def test_a_subnormal_scale(on_cpu):
    assert not np.any(stepper(lrn, alpha=1, k=0, implementation=on_cpu)(5e-20 * NEAR_ONE, G))


@row("A window's squares overflow, with `beta > 0`")
def test_overflow_gives_zero(on_cpu):
    y, dx = stepper(lrn, size=3, alpha=3, beta=1, implementation=on_cpu)([2e19, 1, 0, 0, 2])
    assert_close(y, [0, 0, 0, 0, 2 / 5])
    assert_close(dx, [0, 0, 1 / 2, 1 / 5, -3 / 25])


@row("A window's squares overflow, with `beta < 0`")
def test_overflow_with_a_negative_beta(on_cpu):
    y, dx = stepper(lrn, alpha=5, beta=-1, implementation=on_cpu)([2e19, 1, 0, 0, 0, 2])
    assert_close(y, [np.inf, np.inf, np.nan, 0, 0, 10])
    assert not np.isfinite(dx[:3]).any() and dx[5] == pytest.approx(13)


@row("A zero weight on an overflowed square or a NaN")
def test_a_zero_weight(on_cpu):
    divisive = functools.partial(lrnjax.divisive_norm, weights=[0, 3, 0], implementation=on_cpu)
    gdn = functools.partial(lrnjax.generalized_divisive_norm, gamma=3 * np.eye(3), beta=1)
    x = np.float32([[2e19, 1, 1], [np.nan, 1, 1], [1, 1, 1]])
    assert_close(run(divisive, x)[:, 1:], [[np.nan, 0.5], [np.nan, 0.5], [0.5, 0.5]])
    assert_close(run(gdn, x)[:, 1], [np.nan, np.nan, 0.5])


@row("`l2_normalize` with a norm above 9e37")
def test_a_huge_norm(on_cpu):
    y, dx = stepper(lrnjax.l2_normalize, implementation=on_cpu)([6e37, 8e37], np.float32([1e9, 0]))
    assert_close(y, [0.6, 0.8])
    assert not dx.any()


@row("Derivatives that JAX's own autodiff takes")
def test_the_range_of_autodiff():
    def error(actual, expected):
        return abs(actual - expected).max() / abs(expected).max()

    def gradient(x):
        return jax.vjp(functools.partial(lrn, alpha=1), x)[1](G)[0]

    plain, second = stepper(lrn, alpha=1, implementation="plain"), stepper(gradient)
    for magnitude, holds in [(1e8, True), (1e16, False)]:
        x = np.float32(magnitude) * X
        # The Hessian is symmetric, so its product with x is the gradient's slope along x.
        above, below = (oracle.lrn_grad(np.float64(x) * (1 + h), G, alpha=1) for h in (1e-5, -1e-5))
        errors = [
            error(plain(x, G)[1], oracle.lrn_grad(x, G, alpha=1)),
            error(second(x, x)[1], (above - below) / 2e-5),
        ]
        assert max(errors) < 3e-6 if holds else max(errors) > 0.01

    plain = stepper(lrn, alpha=1, k=0, implementation="plain")
    x = np.float32(1e-14) * NEAR_ONE
    assert_close(plain(x, G)[1], oracle.lrn_grad(x, G, alpha=1, k=0))
    assert np.isnan(plain(x / 100, G)[1]).any()


@row("A traced `alpha`, `k` or weight that is negative")
def test_a_negative_scale(on_cpu):
    def powers(x, k):
        return [lrn(x, 1, alpha=1, beta=beta, k=k, implementation=on_cpu) for beta in (0.75, 1)]

    fractional, whole = run(powers, np.ones(1, np.float32), -3.0)
    assert np.isnan(fractional) and (np.isnan(whole) or whole == -0.5)


def kernels(f, *args):
    return len(kernel_calls(jax.jit(f).lower(*args)))


@row("An automatic mesh over several devices")
@pytest.mark.parametrize(("kind", "count"), [("Auto", 0), ("Explicit", 1)])
def test_meshes(native, kind, count):
    types = (getattr(jax.sharding.AxisType, kind),)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), types, devices=jax.devices("cpu")[:2])):
        x = jax.device_put(X, jax.P("i"))
        assert kernels(lrn, x) == count
        assert kernels(jax.shard_map(lrn, in_specs=jax.P("i"), out_specs=jax.P("i")), x) == 1


@row("`jax.export`")
def test_export(native):
    assert kernels(lrn, X) == 1
    assert "custom_call" not in jax.export.export(jax.jit(lrn), platforms=["cpu"])(X).mlir_module()


@row("Forward-mode and higher derivatives")
def test_forward_mode(native):
    lowered = jax.jit(lambda x, v: jax.jvp(lrn, [x], [v])).lower(X, G)
    assert len(kernel_calls(lowered)) == 1 and "stablehlo.multiply" in lowered.as_text()


@row("The block's gradient for `alpha`, `beta` or `k`")
@pytest.mark.parametrize(("name", "count"), [("bias", 2), ("alpha", 1), ("beta", 1), ("k", 1)])
def test_the_blocks_gradients(native, name, count):
    def loss(value):
        return lrnjax.local_response_norm_pool(X.reshape(4, 4, 64), **{name: value}).sum()

    assert kernels(jax.grad(loss), np.ones(64) if name == "bias" else 1.0) == count


@row('`padding="wrap"` or `"reflect"`')
@pytest.mark.parametrize("padding", ["zeros", "wrap", "reflect"])
def test_padding_takes_a_copy(native, padding):
    f = functools.partial(lrnjax.divisive_norm, weights=np.ones(3), padding=padding)
    memory = jax.jit(f).lower(X).compile(QUICKLY).memory_analysis()
    assert kernels(f, X) == 1 and (memory.temp_size_in_bytes >= X.nbytes) == (padding != "zeros")


@row("A new Python value of `alpha`, `beta` or `k`")
@pytest.mark.parametrize(("number", "compilations"), [(float, 1), (jnp.float32, 0)])
def test_new_values(number, compilations):
    events = []

    def listener(event, *args, **kwargs):
        events.append(event)

    first, second = number(1.234), number(2.345)
    lrn(X, k=first)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        lrn(X, k=second)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert sum("backend_compile" in event for event in events) == compilations


# test_plain.py and parity/test_jax2onnx.py hold these tools' results with "plain".


@row("`jax.experimental.jet`")
def test_jet():
    with pytest.raises((AttributeError, jax.errors.UnexpectedTracerError)):
        jet.jet(lrn, [X], [[G]])


@row("`checkify`")
def test_checkify():
    checked = checkify.checkify(lambda k: lrn(X, k=k), checkify.nan_checks)
    error, y = run(checked, -2.0)
    assert np.isnan(y).all() and error.get() is None


@row("FLOP counts, as in `nnx.tabulate`")
def test_flops(native):
    assert jax.jit(lrn).lower(X).cost_analysis()["flops"] == -1


@row("Exporters to ONNX, such as jax2onnx")
def test_the_primitive_is_in_the_program():
    assert "response_norm[" in str(jax.make_jaxpr(lrn)(X))
    with lrnjax.prefer_implementation("plain"):
        assert "response_norm[" not in str(jax.make_jaxpr(lrn)(X))
