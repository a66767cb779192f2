"""`implementation="plain"` converts to ONNX."""

import jax
import pytest

from tests import oracle
from tests.family import CHANNELS, arguments, expected_step, function

SHAPE = (2, 3, 2, CHANNELS)


@pytest.mark.parametrize(
    "name", ["across", "l2", "divisive", "grn", "gdn", "spatial_gdn", "lcn", "pool"]
)
def test_every_operator(jax2onnx, onnxruntime, name):
    x, p, _ = arguments(name, SHAPE)
    with jax.numpy_dtype_promotion("standard"):  # its `jnp.where` makes Python floats float64
        model = jax2onnx.to_onnx(lambda x: function(name, "plain")(x, p), [SHAPE])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: x})
    oracle.assert_close(y, expected_step(name, SHAPE)[0])
