"""The calls that `implementation=None` leaves to `xla`, though a CPU kernel can run them."""

import jax
import pytest

import lrnjax

pytestmark = pytest.mark.usefixtures("on_cpu")
POOL, L2 = "local_response_norm_pool", "l2_normalize"


def pooling(size, stride):
    return {"window_shape": (size, size), "strides": stride}


@pytest.mark.parametrize(
    ("function", "shape", "kwargs", "reason"),
    [
        (POOL, (1, 400, 400, 32), pooling(300, 1), "101 pooling windows overlap"),
        (POOL, (1, 400, 400, 32), pooling(300, 100), None),
        (POOL, (1, 300, 300, 32), pooling(300, 1), None),
        (POOL, (1, 99, 99, 32), pooling(21, 1), None),
        (POOL, (1, 99, 99, 3), pooling(21, 1), "21 pooling windows overlap"),
        (POOL, (1, 99, 99, 1), {}, "only 1 channel"),
        (L2, (99, 7), {}, "7 contiguous elements"),
        (L2, (99, 8), {}, None),
        (L2, (99, 50, 3), {"axis": 1}, "only 3 norms side by side"),
        (L2, (9, 2, 50), {"axis": 1}, None),
    ],
)
def test_the_default_passes_over_a_slower_kernel(function, shape, kwargs, reason):
    x = jax.ShapeDtypeStruct(shape, "float32")
    choice = lrnjax.choose_implementation(x, function=function, platform="cpu", **kwargs)
    assert choice.name == ("xla" if reason else "native")
    assert not reason or reason in choice.reason
