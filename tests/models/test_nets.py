"""The nets' values, names, image sizes and training."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lrnjax.models import AlexNet, CaffeNet, GoogLeNet, _blocks
from tests import oracle
from tests.models import graphs
from tests.support import run_python


def photographs(*shape):
    return np.random.default_rng(1).integers(0, 256, (*shape, 3), np.uint8)


@functools.cache
def abstract(net):
    return nnx.split(nnx.eval_shape(lambda: net(7, rngs=nnx.Rngs(0))))


def trace(net, images, names, dtype=None):
    """The program that `activations` runs, for a net with no values."""
    graph, state = abstract(net)
    if dtype:
        state = jax.tree.map(lambda a: a.update(dtype=dtype) if a.dtype == "float32" else a, state)
    return jax.make_jaxpr(lambda s, x: nnx.merge(graph, s, copy=True).activations(x, names))(
        state, images
    )


def check_against_onnxruntime(net, path, images, fused_layer):
    """Asking for every layer keeps LRN and the pool apart. Asking for a later one fuses them."""
    model = net.from_onnx(path)
    expected = dict(zip(model.layer_names, graphs.run(path, images), strict=True))

    @nnx.jit
    def run(model, x):
        is_classifier = fused_layer == model.layer_names[-1]
        fused = model(x) if is_classifier else model.activations(x, fused_layer)[fused_layer]
        return model.activations(x, model.layer_names), fused

    layers, fused = run(model, images)
    for name, value in [*layers.items(), (fused_layer, fused)]:
        oracle.assert_close(value, expected[name], 1e-4)
    return model


@pytest.fixture(scope="module")
def alexnet_tensors(tmp_path_factory):
    """AlexNet and CaffeNet share one file of 240 MB."""
    data = tmp_path_factory.mktemp("alexnet") / "weights.data"
    yield data.parent, graphs.external(graphs.seeded_weights(graphs.ALEXNET), data)
    data.unlink()


@pytest.mark.parametrize(
    ("net", "names"),
    [
        (AlexNet, "conv1 norm1 pool1 conv2 norm2 pool2"),
        (CaffeNet, "conv1 pool1 norm1 conv2 pool2 norm2"),
    ],
)
def test_alexnet_and_caffenet_agree_with_onnxruntime(net, names, alexnet_tensors):
    folder, tensors = alexnet_tensors
    path = graphs.save_net(folder / "net.onnx", graphs.ALEXNET, tensors, pool_first=net is CaffeNet)
    # Along the width, each of the three pools has a partial window.
    model = check_against_onnxruntime(net, path, photographs(2, 227, 199), "fc8")
    assert " ".join(model.layer_names) == f"{names} conv3 conv4 conv5 pool5 fc6 fc7 fc8"


def test_googlenet_agrees_with_onnxruntime(tmp_path):
    path = graphs.save_googlenet(tmp_path / "net.onnx")
    # The last pool has two positions along the width.
    model = check_against_onnxruntime(GoogLeNet, path, photographs(1, 224, 257), "pool2/3x3_s2")

    names = model.layer_names
    weights = [
        n.input[1] for n in graphs.onnx.load(graphs.GOOGLENET).graph.node if n.op_type == "Conv"
    ]
    convolutions = [name.removesuffix("_w_0") for name in weights]
    assert [name for name in names if name in convolutions] == convolutions
    others = [name for name in names if name not in convolutions]
    assert [name for name in others if not name.endswith(("/pool", "/output"))] == [
        *("pool1/3x3_s2", "pool1/norm1", "conv2/norm2", "pool2/3x3_s2"),
        *("pool3/3x3_s2", "pool4/3x3_s2", "pool5/7x7_s1", "loss3/classifier"),
    ]


@pytest.mark.parametrize(
    ("net", "names", "convolutions", "fused"),
    [
        (AlexNet, ["pool2"], 3, 2),
        (AlexNet, ["conv3", "norm1"], 4, 1),
        (CaffeNet, ["norm1", "pool2"], 3, 1),
        (CaffeNet, ["conv1"], 1, 0),
        (GoogLeNet, ["inception_3a/3x3_reduce", "pool1/norm1"], 5, 2),
        (GoogLeNet, [], 0, 0),
    ],
)
def test_activations_stop_at_the_last_name_and_fuse_where_no_name_is_inside(
    net, names, convolutions, fused, monkeypatch
):
    calls, real = [], _blocks.local_response_norm_pool
    monkeypatch.setattr(
        _blocks, "local_response_norm_pool", lambda x, **k: calls.append(x) or real(x, **k)
    )
    program = trace(net, photographs(1, 40, 50), names)
    assert sum(e.primitive.name == "conv_general_dilated" for e in program.eqns) == convolutions
    assert (len(calls), len(program.out_avals)) == (fused, len(names))


@pytest.mark.parametrize(
    ("net", "layer", "least"),
    [
        *[(AlexNet, "conv1", 11), (AlexNet, "pool1", 15), (CaffeNet, "conv3", 23)],
        *[(CaffeNet, "pool5", 39), (GoogLeNet, "pool1/norm1", 3), (GoogLeNet, "pool2/3x3_s2", 7)],
        *[(GoogLeNet, "pool3/3x3_s2", 15), (GoogLeNet, "pool4/3x3_s2", 31)],
    ],
)
def test_the_smallest_image_gives_one_position_and_a_smaller_one_is_refused(net, layer, least):
    assert trace(net, photographs(2, least, least), [layer]).out_avals[0].shape[:3] == (2, 1, 1)
    with pytest.raises(ValueError, match=f"at least {least} .* '{layer}', got {least - 1}×99"):
        trace(net, photographs(1, least - 1, 99), [layer])


def test_alexnets_dense_layers_take_a_range_of_sizes():
    assert trace(AlexNet, photographs(2, 199, 230), "fc8").out_avals[0].shape == (2, 7)
    for size in [(198, 227), (227, 231)]:
        with pytest.raises(ValueError, match="from 199 to 230 pixels .* AlexNet's 'fc6'"):
            trace(AlexNet, photographs(1, *size), "fc6")


@pytest.mark.parametrize(
    ("images", "weights"), [("float16", "float32"), ("int32", "bfloat16"), ("float64", "float32")]
)
def test_a_net_computes_in_the_dtype_of_its_weights(images, weights):
    program = trace(CaffeNet, photographs(1, 227, 227).astype(images), "fc8", jnp.dtype(weights))
    assert program.out_avals[0].dtype == weights


@pytest.mark.parametrize(
    ("shape", "names", "message"),
    [
        ((1, 3, 64, 64), ["conv1"], r"\(N, H, W, 3\), got \(1, 3, 64, 64\).* channels first"),
        ((64, 64, 3), ["conv1"], r"images\[None\]"),
        ((1, 64, 64, 4), ["conv1"], r"must be RGB.* got \(1, 64, 64, 4\)(?!\.)"),
        ((1, 64, 64, 3), ["conv1", "Norm2"], "AlexNet's layer_names, got 'Norm2'.* are 'norm2'"),
        ((1, 64, 64, 3), 3, "layer_names, got 3"),
    ],
)
def test_bad_images_and_names(shape, names, message):
    with pytest.raises(ValueError, match=message):
        trace(AlexNet, np.zeros(shape, np.uint8), names)


def test_bad_settings():
    with pytest.raises(ValueError, match="num_classes must be at least 1, got 0"):
        GoogLeNet(0, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="rngs must be an nnx.Rngs.* got 0"):
        GoogLeNet(rngs=0)


@pytest.mark.parametrize(
    ("net", "rates"),
    [
        (AlexNet, {"fc7": 0.5, "fc8": 0.5}),
        (CaffeNet, {"fc7": 0.5, "fc8": 0.5}),
        (GoogLeNet, {"classifier": 0.4}),
    ],
)
def test_dropout_has_caffes_places_and_rates(net, rates):
    modules = nnx.iter_modules(nnx.merge(*abstract(net)))
    assert {path[0]: m.rate for path, m in modules if getattr(m, "rate", 0)} == rates


@pytest.mark.slow
def test_alexnet_trains_from_scratch():
    model = AlexNet(2, rngs=nnx.Rngs(jax.random.key(0, impl="rbg")))  # a quicker generator
    model.eval()  # or dropout's noise would hide so few steps
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    images = photographs(2, 199, 199) // 4 + photographs(2, 1, 1) // 4 * 3

    def loss_of(params):
        logits = nnx.merge(graph, params, rest, copy=True)(images)
        return -jax.nn.log_softmax(logits).diagonal().mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(params):
        loss, grads = jax.value_and_grad(loss_of)(params)
        return jax.tree.map(lambda p, g: p - 0.02 * g, params, grads), loss

    losses = []
    for _ in range(3):
        params, loss = step(params)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(math.log(2), rel=0.2)
    assert losses[-1] < 0.95 * math.log(2) and losses == sorted(losses, reverse=True)
    assert np.ptp(np.asarray(params["conv1"]["bias"][...])) > 0  # it starts as a constant


@pytest.mark.parametrize(("std", "expected"), [(0.01, 0.01), (None, (5 * 5 * 16) ** -0.5)])
def test_initial_weights(std, expected):
    kernel, bias = _blocks.initial_weights((5, 5, 16, 48), std, 0.25, nnx.Rngs(0))
    assert np.sqrt(np.mean(np.asarray(kernel[...]) ** 2)) == pytest.approx(expected, rel=0.02)
    assert bias[...].tolist() == [0.25] * 48


@pytest.mark.slow
def test_importing_lrnjax_loads_neither_flax_nor_onnx():
    code = """
import sys, lrnjax
print(sorted({"flax", "onnx"} & set(sys.modules)), end=" ")
lrnjax.models.GoogLeNet
print(sorted({"flax", "onnx"} & set(sys.modules)))
"""
    assert run_python(code) == "[] ['flax']\n"
