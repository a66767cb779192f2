"""Each contender does the case's work, and the check before a timing would see if it did not."""

import functools

import jax
import numpy as np
import pytest

from benchmarks import cases, checking, contenders, nets
from benchmarks.cases import BOTH, FORWARD, Case
from benchmarks.layers import Layer, PoolLayer
from tests.family import QUICKLY

TINY = Layer("Tiny", 4, 6, 7)
POOL = cases.lrn_pool(PoolLayer(TINY, ceil_mode=True), 3, False)
GDN = cases.over_channels("gdn", TINY, 3, False)
LCN = Case("lcn", "Tiny", (3, 6, 7, 2), True, {"size": 3, "sigma": 1.0, "axis": (1, 2)})


def weighted(window, padding):
    return cases.divisive(TINY, 1, False, window).with_kwargs(padding=padding).learning("weights")


def windowed_gdn(**options):
    case = GDN.but(parameters=cases.gdn_parameters(4, (2, 3), **options))
    return case.with_kwargs(alpha=1.0, epsilon=1.0, padding="edge")


@pytest.mark.parametrize(
    ("case", "contender"),
    [
        (cases.learned_constants(POOL), "hand-written"),
        (POOL.with_kwargs(pool_first=True).but(dtype="bfloat16"), "drop-in"),
        (weighted((3,), "zeros"), "hand-written"),
        (weighted((6,), "wrap"), "banded product"),
        (weighted((3, 2, 5), "zeros"), "dense convolution"),
        (cases.over_channels("grn", TINY, 3, False), "hand-written"),
        (GDN, "hand-written"),
        (windowed_gdn(depthwise=True), "hand-written"),
        (windowed_gdn(), "shifted slices"),
        (LCN, "hand-written"),
        (LCN.with_kwargs(padding="reflect", variance="residual"), "banded product"),
        (LCN.with_kwargs(sigma=None, channel_axis=3), "reduce_window"),
    ],
    ids=lambda value: getattr(value, "operator", value),
)
def test_each_form_passes_the_check_and_any_wrong_result_fails_it(case, contender):
    sample = checking.sample(case)
    x, g = (checking.repeat(v, case.shape[0]).astype(case.dtype) for v in (sample.x, sample.g))
    program = jax.jit(contenders.program(case, contender, BOTH), compiler_options=QUICKLY)
    results = [np.asarray(v, np.float32) for v in program(x, g, *sample.parameters)]
    results[:2] = map(checking.ends, results[:2])
    checking.error(case, BOTH, sample, results)
    for i, v in enumerate(results):
        for wrong in (v * 1.1, v * np.nan, v[None]):
            with pytest.raises(ArithmeticError, match=f"wrong result {i}"):
                checking.error(case, BOTH, sample, [*results[:i], wrong, *results[i + 1 :]])


@pytest.mark.parametrize(
    ("name", "contender", "calls"),
    [
        ("CIFAR net", "no LRN", 0),
        ("CIFAR net", "shard_map", 2),
        ("AlexNet", "lrnjax", 2),
        ("ConvNeXt V2 block", "lrnjax", 1),
        ("codec", "lrnjax", 4),
    ],
)
def test_each_net_uses_all_its_layers_and_the_contenders_form(name, contender, calls, monkeypatch):
    case, net, seen = cases.net(name, 2).but(devices=2), nets.NETS[name], []
    public = contenders.OPERATORS[net.operator]
    function = getattr(contenders.lrnjax, public)
    monkeypatch.setattr(
        contenders.lrnjax,
        public,
        lambda *args, **kwargs: seen.append(1) or function(*args, **kwargs),
    )
    shapes = [case.shape, (), *(s for kernel in net.kernels for s in (kernel, kernel[-1:]))]
    arrays = map(functools.partial(jax.ShapeDtypeStruct, dtype="float32"), shapes)
    jaxpr = jax.make_jaxpr(contenders.program(case, contender, FORWARD))(*arrays).jaxpr
    used = {id(v) for equation in jaxpr.eqns for v in equation.invars}
    assert len(seen) == calls and all(id(v) in used for v in jaxpr.invars[2:])
