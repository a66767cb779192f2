"""Arrays split over 8 host devices: the values, the collectives, and what runs on each shard."""

import contextlib
import dataclasses
import functools
import math
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import lrnjax
from lrnjax._core import jax_compat
from tests import oracle
from tests.family import (
    CASES,
    CHANNELS,
    KERNELS,
    QUICKLY,
    SMALL,
    arguments,
    assert_all_close,
    direction,
    each,
    expected_slopes,
    expected_step,
    formula_step,
    function,
    kernel_calls,
    multiples,
    run,
    shapes,
    stacked,
    summed,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("needs_native", "quickly")

SHAPE = (4, 8, 4, CHANNELS)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


def make_mesh(kind, shape=(4, 2)):
    return jax.make_mesh(shape, ("i", "j"), MESHES[kind], devices=jax.devices("cpu"))


def independent(name):
    """Splits the batch, and another axis too if there is one that the call does not mix."""
    free = [axis for axis in (1, 2, 3) if axis not in CASES[name].axes]
    return P("i", *("j" if [axis] == free[:1] else None for axis in (1, 2, 3)))


def through_the_window(name):
    return P("j", *("i" if axis == CASES[name].axes[0] else None for axis in (1, 2, 3)))


def placed(name, mesh, spec, shape=SHAPE):
    def place(v):
        whole = [None if n == 1 else s for n, s in zip(v.shape, spec, strict=True)]
        return jax.device_put(v, NamedSharding(mesh, P(*whole)))

    x, p, g = arguments(name, shape)
    return place(x), jax.device_put(p, NamedSharding(mesh, P())), jax.tree.map(place, g)


def collectives(compiled):
    """Each collective's kind, and the number of elements that it delivers to a device."""
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    return [(kind, sum(map(math.prod, shapes(results)))) for results, kind in found]


def check_step(name, step, args):
    """Checks the results and gradients. Returns the compiled program, and its collectives."""
    compiled = jax.jit(step).lower(*args).compile(QUICKLY)
    results = compiled(*args)
    assert_all_close(results, expected_step(name, args[0].shape))
    assert results[1].sharding.is_equivalent_to(args[0].sharding, 4)
    return compiled, collectives(compiled)


def assert_only_parameters_are_summed(name, found):
    size = sum(v.size for v in CASES[name].parameters.values())
    assert {kind for kind, _ in found} == ({"all-reduce"} if size else set())
    results = jax.tree.leaves(expected_step(name, SHAPE)[0])
    # Once for each axis of the mesh, and each result that the gradient comes through.
    assert sum(elements for _, elements in found) <= 2 * len(results) * size


def assert_kernels_ran(implementation, program, shard):
    sizes = [max(map(math.prod, results)) for results in kernel_calls(program)]
    assert len(sizes) >= 2 if implementation in KERNELS else not sizes
    assert not sizes or max(sizes) == math.prod(shard)


def mapped(f, mesh, spec, **options):
    return jax.shard_map(f, mesh=mesh, in_specs=(spec, P()), out_specs=spec, **options)


@pytest.mark.parametrize(
    ("name", "implementation", "how"),
    [
        ("across", "native", "explicit"),
        ("traced", "native", "shard_map"),
        ("pool", "native", "explicit"),
        ("l2_and_norm", "native", "explicit"),
        ("grn", "native", "shard_map"),
        ("spatial_gdn", "xla", "explicit"),
        ("lcn", "xla", "explicit"),
    ],
)
def test_independent_shards_run_alone(name, implementation, how):
    mesh, spec = make_mesh("explicit" if how == "explicit" else "auto"), independent(name)
    f, args = function(name, implementation), placed(name, mesh, spec)
    f = mapped(f, mesh, spec, check_vma=True) if how == "shard_map" else f
    with jax.set_mesh(mesh):
        compiled, found = check_step(name, with_gradients(f), args)
    assert_only_parameters_are_summed(name, found)
    assert_kernels_ran(implementation, compiled, args[0].sharding.shard_shape(SHAPE))


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("across", "native"),
        ("across", "xla"),
        ("l2_and_norm", "native"),
        ("divisive", "native"),
        ("spatial_gdn", "xla"),
    ],
)
def test_an_automatic_mesh_needs_no_communication(name, implementation):
    spec = independent(name)
    if implementation == "native" and spec[1] is None:  # it splits no axis after a normalized one
        spec = P("i", None, None, None)
    args = placed(name, make_mesh("auto"), spec)
    compiled, found = check_step(name, with_gradients(function(name, implementation)), args)
    assert_only_parameters_are_summed(name, found)
    assert_kernels_ran(implementation, compiled, args[0].sharding.shard_shape(SHAPE))


def test_conv_convolves_on_an_automatic_mesh_and_gathers_nothing():
    args = placed("across", make_mesh("auto"), independent("across"))
    step = with_gradients(function("across", "conv"))
    assert "convolution" in jax.jit(step).lower(*args).as_text()
    _, found = check_step("across", step, args)
    assert all(kind == "all-reduce" and elements <= 2 for kind, elements in found)


def test_to_agree_on_a_branch_devices_exchange_at_most_a_number_for_each_channel():
    args = placed("lcn", make_mesh("auto"), independent("lcn"))
    _, found = check_step("lcn", with_gradients(function("lcn", None)), args)
    assert all(kind == "all-reduce" and elements <= CHANNELS for kind, elements in found)


@pytest.mark.parametrize(
    ("name", "kind", "shape", "spec"),
    [
        ("traced", "auto", (2, 2), P(("i", "j"))),
        ("pool", "auto", (2, 4), P("i")),
        ("grn", "mixed", (2, 2), P("i")),
    ],
)
def test_a_batch_split_by_in_shardings(name, kind, shape, spec):
    mesh, args = make_mesh(kind, shape), arguments(name, SHAPE)
    split, whole = NamedSharding(mesh, spec), NamedSharding(mesh, P())
    f = function(name, "native" if name == "grn" else None)  # None finds too few channels
    step = jax.jit(with_gradients(f), in_shardings=(split, whole, split))
    with jax.set_mesh(mesh) if kind == "mixed" else contextlib.nullcontext():
        args = jax.device_put(args, (split, whole, split)) if kind == "mixed" else args
        compiled = step.lower(*args).compile(QUICKLY)
        assert_all_close(compiled(*args), expected_step(name, SHAPE))
    assert_only_parameters_are_summed(name, collectives(compiled))
    assert_kernels_ran("native", compiled, split.shard_shape(SHAPE))


@pytest.mark.parametrize("mask_shape", [(4, 1, 4, 1), (8, 1, 1)])
def test_a_mask_under_an_automatic_mesh(mask_shape):
    x, p, g = placed("grn", make_mesh("auto"), P("i", None, None, None))
    mask = oracle.random(mask_shape, seed=4) > -0.5

    def f(x, p):
        return lrnjax.global_response_norm(x, **p, mask=mask, implementation="native")

    compiled = jax.jit(with_gradients(f)).lower(x, p, g).compile(QUICKLY)
    y, dx, dp = compiled(x, p, g)
    expected = oracle.grn_step(*jax.device_get((x, g)), **jax.device_get(p), mask=mask)
    assert_all_close((y, dp | {"x": dx}), expected)
    assert_only_parameters_are_summed("grn", collectives(compiled))
    assert_kernels_ran("native", compiled, x.sharding.shard_shape(SHAPE))


def test_an_automatic_split_through_a_kernels_window_is_still_right():
    args = placed("pool", make_mesh("auto"), through_the_window("pool"))
    results = run(with_gradients(function("pool", "native")), *args)
    assert_all_close(results, expected_step("pool", SHAPE))


def test_a_batch_that_the_devices_do_not_divide():
    def step(x, p, g):
        split = NamedSharding(make_mesh("auto", (3, 1)), P("i"))
        x, g = jax.lax.with_sharding_constraint((x, g), split)
        return with_gradients(function("grn", "native"))(x, p, g)

    assert_all_close(run(step, *arguments("grn", SHAPE)), expected_step("grn", SHAPE))


@pytest.mark.parametrize(
    ("name", "kind"), [("pool", "auto"), ("grn", "explicit"), ("gdn", "explicit")]
)
def test_per_example_gradients_with_parameters_made_outside_the_mesh(name, kind):
    """Only the first parameter is differentiated. The others are closed over."""
    x, p, g = arguments(name, SMALL)
    xs, gs = multiples(x, 4), multiples(g, 4)
    results, dx, dp = stacked(map(formula_step, [name] * 4, xs, [p] * 4, gs))

    f = function(name, "native" if CASES[name].kernels else None)
    closed, first = jax.tree.map(jax.numpy.asarray, p), next(iter(p))
    step = jax.vmap(with_gradients(lambda x, value: f(x, closed | {first: value})), (0, None, 0))
    with jax.set_mesh(make_mesh(kind)):
        x, g = jax.device_put((stacked(xs), stacked(gs)), P("i"))
        compiled = jax.jit(step).lower(x, closed[first], g).compile(QUICKLY)
        assert_all_close(compiled(x, closed[first], g), (results, dx, dp[first]))
    a_flag = ("all-reduce", 0)  # it holds no numbers. GDN's examples must agree on a branch.
    assert set(collectives(compiled)) <= ({a_flag} if name == "gdn" else set())


@pytest.mark.parametrize("padding", ["edge", "reflect", "wrap"])
def test_padding_exchanges_nothing_along_the_batch(padding):
    x = jax.ShapeDtypeStruct(SHAPE, "float32", sharding=NamedSharding(make_mesh("auto"), P("i")))
    grad = jax.grad(lambda x: lrnjax.divisive_norm(x, np.ones(3), padding=padding).sum())
    assert not collectives(jax.jit(grad).lower(x).compile(QUICKLY))


@each("divisive", "gdn")
def test_gradients_inside_shard_map_over_part_of_an_explicit_mesh(name):
    mesh = make_mesh("explicit")
    f = mapped(function(name, None), mesh, P("i"), axis_names={"i"})
    with jax.set_mesh(mesh):
        check_step(name, with_gradients(f), placed(name, mesh, P("i", None, None, None)))


@each("lcn", "gdn")
def test_the_same_on_an_array_that_the_rest_of_the_mesh_splits(name):
    mesh = make_mesh("explicit")
    f = mapped(function(name, None), mesh, P("i"), axis_names={"i"})
    with jax.set_mesh(mesh):
        check_step(name, with_gradients(f), placed(name, mesh, P("i", "j", None, None)))


def test_an_automatic_mesh_with_no_batch_axis():
    values = oracle.random((8, 4))
    x = jax.device_put(values, NamedSharding(make_mesh("auto"), P("i")))
    assert lrnjax.choose_implementation(x, axis=0).name == "xla"
    y = lrnjax.local_response_norm(x, alpha=2.0, axis=0, implementation="native")
    oracle.assert_close(y, oracle.lrn(values, alpha=2.0, axis=0))


@pytest.mark.parametrize("swept", [False, True])
def test_a_batch_inside_vmap_stays_split_under_an_automatic_mesh(swept):
    x, p, g = arguments("traced", SHAPE)
    xs, ps, gs = multiples(x, 3), multiples(p, 3) if swept else [p] * 3, multiples(g, 3)
    results, dx, dp = zip(*map(formula_step, ["traced"] * 3, xs, ps, gs), strict=True)
    p, dp = (stacked(ps), stacked(dp)) if swept else (p, summed(dp))

    step = with_gradients(jax.vmap(function("traced", None), (0, 0 if swept else None)))
    split = NamedSharding(make_mesh("auto"), P(None, "i"))
    x, g = jax.device_put((stacked(xs), stacked(gs)), split)
    compiled = jax.jit(step).lower(x, p, g).compile(QUICKLY)
    assert_all_close(compiled(x, p, g), (stacked(results), stacked(dx), dp))
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert_kernels_ran("native", compiled, x.sharding.shard_shape(x.shape))


def test_pmap():
    def step(x, p, g):
        results, dx, dp = with_gradients(function("pool", "native"))(x, p, g)
        return results, dx, jax.lax.psum(dp, "i")

    x, p, g = arguments("pool", SHAPE)
    x, g = jax.tree.map(lambda v: v[:, None], (x, g))
    step = jax.pmap(step, "i", in_axes=(0, None, 0), out_axes=(0, 0, None))
    lowered = step.lower(x, p, g)
    compiled = lowered.compile(QUICKLY)
    *arrays, dp = jax.device_get(compiled(x, p, g))
    assert_all_close((*jax.tree.map(lambda v: v[:, 0], arrays), dp), expected_step("pool", SHAPE))
    assert_only_parameters_are_summed("pool", collectives(compiled))
    assert_kernels_ran("native", lowered, SHAPE[1:])


@pytest.mark.parametrize(("name", "kind"), [("traced", "explicit"), ("divisive", "auto")])
def test_a_split_window_exchanges_only_its_edges(name, kind):
    shape = tuple(64 if axis == CASES[name].axes[0] else 4 for axis in range(4))
    args = placed(name, make_mesh(kind), through_the_window(name), shape)
    _, found = check_step(name, with_gradients(function(name, "xla")), args)
    edges = [elements for kind, elements in found if kind == "collective-permute"]
    # A window's length, of a shard's 16 rows. Divisive rows are padded for their 2 channel taps.
    assert edges and max(edges) <= (3 * (2 * 4 * 5) if name == "divisive" else 4 * (2 * 4 * 4))
    others = [c for c in found if c[0] != "collective-permute"]
    assert_only_parameters_are_summed(name, others)


@pytest.mark.parametrize(("name", "kind"), [("l2_and_norm", "auto"), ("grn", "explicit")])
def test_a_split_norm_is_reduced_and_nothing_is_gathered(name, kind):
    args = placed(name, make_mesh(kind), through_the_window(name))
    implementation = "xla" if kind == "auto" else None
    _, found = check_step(name, with_gradients(function(name, implementation)), args)
    assert {kind for kind, _ in found} == {"all-reduce"}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("traced", "split window"),
        ("pool", "explicit"),
        ("l2_and_norm", "shard_map"),
        ("lcn", "part"),
        ("pool", "part"),
    ],
)
def test_tangents_and_second_derivatives(name, how):
    """With "part", a `shard_map` is over only part of an explicit mesh."""
    mesh, f = make_mesh("explicit"), function(name, None)
    spec = through_the_window(name) if how == "split window" else P("i", None, None, None)
    if how in ("shard_map", "part"):
        f = mapped(f, mesh, spec, axis_names={"i"} if how == "part" else {"i", "j"})

    def derivatives(x, p, g, v):
        _, tangent = jax.jvp(lambda x: f(x, p), [x], [v])
        _, pullback = jax.vjp(lambda x: with_gradients(f)(x, p, g)[1], x)
        return tangent, *pullback(v)

    (x, p, g), (v, _) = placed(name, mesh, spec), direction(name, SHAPE)
    expected = expected_slopes(name, SHAPE, (v, jax.tree.map(lambda _: 0, p)))[:2]
    with jax.set_mesh(mesh):
        args = x, p, g, jax.device_put(v, spec)
        compiled = jax.jit(derivatives).lower(*args).compile(QUICKLY)
        assert_all_close(compiled(*args), expected)
    kinds = {kind for kind, _ in collectives(compiled)}
    assert kinds <= ({"collective-permute", "all-reduce"} if how == "split window" else set())


@pytest.mark.parametrize(
    ("kind", "spec", "in_context", "expected"),
    [
        ("explicit", P("i", "j"), False, "native"),
        ("explicit", P(("i", "j"), None), True, "native"),
        ("explicit", P(), False, "native"),
        ("explicit", P("i", None, "j"), True, "xla"),
        ("auto", P("i", "j"), True, "native"),
        ("auto", P(), False, "native"),
        ("mixed", P("i", "j"), True, "native"),
        ("mixed", P(None, None, "i"), False, "xla"),
    ],
)
def test_choose_implementation_says_what_runs(kind, spec, in_context, expected):
    mesh, values = make_mesh(kind), oracle.random((8, 2, 8))
    x = jax.device_put(values, NamedSharding(mesh, spec))
    f = functools.partial(lrnjax.local_response_norm, alpha=2.0)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        abstract = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        assert lrnjax.choose_implementation(x).name == expected
        assert lrnjax.choose_implementation(abstract).name == expected
        assert len(kernel_calls(jax.jit(f).lower(x))) == (expected == "native")
        y = f(x)
        if expected == "xla":
            assert "normalized axes whole" in lrnjax.choose_implementation(x).reason
            with pytest.raises(ValueError, match="normalized axes whole"):
                f(x, implementation="native")
    oracle.assert_close(y, oracle.lrn(values, alpha=2.0))
    assert y.sharding.is_equivalent_to(x.sharding, 3)


@pytest.mark.parametrize("kind", ["auto", "mixed"])
def test_shard_map_over_part_of_the_mesh(kind):
    mesh, asked = make_mesh(kind), []

    def f(x, p):
        asked.append(lrnjax.choose_implementation(x).name)
        return function("across", None)(x, p)

    args = placed("across", mesh, P("i", "j", None, None))
    with jax.set_mesh(mesh):
        step = with_gradients(mapped(f, mesh, P("i"), axis_names={"i"}))
        compiled, found = check_step("across", step, args)
        # jax 0.10 itself gathers the other explicit axes here, whatever the function.
        sine = mapped(lambda x, p: jax.numpy.sin(x), mesh, P("i"), axis_names={"i"})
        unavoidable = collectives(jax.jit(sine).lower(*args[:2]).compile(QUICKLY))
    assert set(found) == set(unavoidable) and asked == ["native"]
    assert_kernels_ran(asked[0], compiled, args[0].sharding.shard_shape(SHAPE))


@pytest.mark.parametrize(("name", "how"), [("traced", "explicit"), ("pool", "shard_map")])
def test_a_sweep_split_over_devices(name, how):
    """`x` is whole on every device, and the parameters differ."""
    mesh, (x, p, g) = make_mesh("explicit"), arguments(name, SMALL)
    ps, gs = multiples(p, 4), multiples(g, 4)
    results, dx, dp = stacked(map(formula_step, [name] * 4, [x] * 4, ps, gs))
    f = jax.vmap(function(name, "native"), (None, 0))
    if how == "shard_map":
        f = jax.shard_map(f, in_specs=(P(), P("i")), out_specs=P("i"))
    with jax.set_mesh(mesh):
        args = jax.device_put(x, P()), *jax.device_put((stacked(ps), stacked(gs)), P("i"))
        compiled = jax.jit(with_gradients(f)).lower(*args).compile(QUICKLY)
        assert_all_close(compiled(*args), (results, dx.sum(0), dp))
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}  # of dx


@pytest.mark.parametrize(("split", "spec"), [("g", P("i", "j")), ("x", P("j", None, None, "i"))])
def test_the_backward_pass_alone_with_one_array_split(spec, split):
    x, _, g = arguments("across", SHAPE)
    arrays, sharding = {"x": x, "g": g}, NamedSharding(make_mesh("explicit"), spec)
    arrays[split] = jax.device_put(arrays[split], sharding)
    dx = lrnjax.local_response_norm_grad(**arrays, size=4, alpha=2.0, k=1.5)
    oracle.assert_close(dx, expected_step("across", SHAPE)[1])
    assert dx.sharding.is_equivalent_to(sharding, 4)


@each("divisive", "pool", "gdn")
def test_parameters_stored_split_among_the_devices(name):
    mesh = make_mesh("explicit")
    x, p, g = placed(name, mesh, P("i", None, None, None))
    with jax.set_mesh(mesh):
        p = {key: jax.device_put(v, P("j")) if v.ndim else v for key, v in p.items()}
        check_step(name, with_gradients(function(name, None)), (x, p, g))


@pytest.mark.parametrize("devices", [1, 4])
def test_a_mesh_axis_of_one_device_splits_nothing(devices):
    args = placed("across", make_mesh("explicit", (devices, 1)), P("i", None, None, "j"))
    compiled, found = check_step("across", with_gradients(function("across", "native")), args)
    assert not found
    assert_kernels_ran("native", compiled, args[0].sharding.shard_shape(SHAPE))


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_an_array_never_placed_follows_the_current_mesh(kind):
    x, p, g = jax.tree.map(jax.numpy.asarray, arguments("across", SHAPE))
    with jax.set_mesh(make_mesh(kind)):
        assert lrnjax.choose_implementation(x).name == "native"
        lowered = jax.jit(with_gradients(function("across", None))).lower(x, p, g)
        assert_all_close(lowered.compile(QUICKLY)(x, p, g), expected_step("across", SHAPE))
    assert_kernels_ran("native", lowered, SHAPE)


@pytest.mark.parametrize(
    ("name", "how"), [("across", "split window"), ("grn", "auto"), ("pool", "auto")]
)
def test_the_forms_for_accelerators_gather_nothing(name, how, monkeypatch):
    """XLA adds collectives when it compiles, so these forms are compiled for CPU devices."""
    on_cpu = jax_compat._lowering_target
    monkeypatch.setattr(
        jax_compat, "_lowering_target", lambda *a: dataclasses.replace(on_cpu(*a), platform="cuda")
    )
    split = how == "split window"
    shape = tuple(
        64 if split and axis == CASES[name].axes[0] else n for axis, n in enumerate(SHAPE)
    )
    spec = through_the_window(name) if split else independent(name)
    args = placed(name, make_mesh("auto"), spec, shape)
    _, found = check_step(name, with_gradients(function(name, None)), args)
    assert {kind for kind, _ in found} <= {"all-reduce", *["collective-permute"] * split}


@pytest.mark.parametrize(("how", "platform"), [("explicit", "cuda"), ("shard_map", "tpu")])
def test_sharded_calls_lower_for_accelerators(how, platform):
    mesh, spec = make_mesh("explicit"), independent("pool")
    f, args = function("pool", None), placed("pool", mesh, spec)
    step = with_gradients(mapped(f, mesh, spec) if how == "shard_map" else f)
    lowered = jax.jit(step).trace(*args).lower(lowering_platforms=(platform,))
    assert not kernel_calls(lowered)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs jax 0.12")
@pytest.mark.parametrize("how", ["explicit", "one device", "shard_map"])
def test_the_gpu_kernel_lowers_on_each_shard(how):
    mesh = make_mesh("explicit", (1, 1) if how == "one device" else (4, 2))
    spec, f = independent("across"), function("across", "pallas")
    x, p, _ = placed("across", mesh, spec)
    f = mapped(f, mesh, spec) if how == "shard_map" else f
    ((y,),) = kernel_calls(jax.jit(f).trace(x, p).lower(lowering_platforms=("cuda",)))
    assert math.prod(y) == math.prod(x.sharding.shard_shape(SHAPE))
