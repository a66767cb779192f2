"""Each contender does the case's work, and the check before a timing would see if it did not."""

from unittest import mock

import jax
import numpy as np
import pytest

import lrnjax
from benchmarks import cases, checking, contenders, nets, sweep
from benchmarks.cases import BOTH, FORWARD
from benchmarks.layers import Layer, PoolLayer
from lrnjax.models import _blocks

TINY = Layer("Tiny", 4, 6, 7)
POOL = cases.lrn_pool(PoolLayer(TINY, ceil_mode=True), 3, False)
GDN = cases.over_channels("gdn", TINY, 3, False)
LCN = cases.contrast(TINY, 3, True, size=3, sigma=1.0)


def weighted(window, padding):
    return cases.divisive(TINY, 1, False, window).with_kwargs(padding=padding).learning("weights")


def windowed_gdn(**options):
    case = GDN.but(parameters=cases.gdn_parameters(4, (2, 3), **options))
    return case.with_kwargs(alpha=1.0, epsilon=1.0, padding="edge")


@pytest.mark.parametrize(
    ("case", "contender"),
    [
        (cases.learned_constants(POOL), "hand-written"),
        (POOL.with_kwargs(pool_first=True).but(dtype="bfloat16"), "bias outside"),
        (weighted((3,), "zeros"), "hand-written"),
        (weighted((6,), "wrap"), "banded product"),
        (weighted((3, 2, 5), "zeros"), "dense convolution"),
        (cases.over_channels("l2", TINY, 3, True), "hand-written"),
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
    assert contender in contenders.by_hand(case) or contender not in contenders.BY_HAND
    program = jax.jit(contenders.program(case, contender, BOTH))
    results = [np.asarray(v, np.float32) for v in program(*checking.inputs(case))]
    checking.check(case, BOTH, results)
    for i, v in enumerate(results):
        for wrong in (v * 1.1, v * np.nan, v[..., None]):
            with pytest.raises(ArithmeticError, match=f"wrong result {i}"):
                checking.check(case, BOTH, [*results[:i], wrong, *results[i + 1 :]])


@pytest.mark.parametrize(
    ("name", "calls"),
    [("CIFAR-size net", 2), ("GoogLeNet", 2), ("ConvNeXt V2 block", 1), ("Codec with GDN", 4)],
)
def test_each_net_uses_all_its_parameters_and_only_the_contenders_form(name, calls):
    case, operator = nets.case(name, 2), nets.NETS[name].operator
    form = mock.Mock(wraps=contenders.BY_HAND["hand-written"][operator])
    x = jax.ShapeDtypeStruct(case.shape, case.dtype)
    with mock.patch.dict(contenders.BY_HAND["hand-written"], {operator: form}):
        program = contenders.program(case, "hand-written", FORWARD)
        jaxpr = jax.make_jaxpr(program)(x, None, *case.parameters.values()).jaxpr
    used = {id(v) for equation in jaxpr.eqns for v in equation.invars}
    assert form.call_count == calls and all(id(v) in used for v in jaxpr.invars)
    assert "lrnjax" not in str(jaxpr)


def test_the_models_are_given_the_call_that_they_make_themselves():
    x, bias = np.random.default_rng(0).uniform(-300, 300, (2, 1, 6, 6, 8)).astype(np.float32)
    own = _blocks.fused_norm_pool(x, bias[0, 0, 0], True)
    given = nets.fused_norm_pool(lrnjax.local_response_norm_pool, x, bias[0, 0, 0], True)
    np.testing.assert_array_equal(given, own)


def test_the_sweep_is_seeded_and_covers_every_function_layout_and_dtype():
    calls = [sweep.case(i, seed=0)[0] for i in range(112)]
    assert [call.name for call in calls[:20]] == [sweep.case(i, 0)[0].name for i in range(20)]
    assert calls[0].name != sweep.case(0, seed=1)[0].name
    for operator in contenders.OPERATORS:
        own = [call for call in calls if call.operator == operator]
        assert len(own) == 16 and {call.last for call in own} == {True, False}
        assert len({call.dtype for call in own}) > 1
        case = min(own, key=lambda call: len(call.shape))  # lrnjax is strictest at a low rank
        x, g, *parameters = contenders.arguments(case)
        by_hand = contenders.function(case, contenders.by_hand(case)[0])
        assert jax.eval_shape(by_hand, x, *parameters).shape == g.shape
