"""Where OpenVINO's CPU plugin departs from its definition, as docs/porting.md says."""

import numpy as np
import pytest

import lrnjax
from lrnjax import conventions
from tests.parity.test_openvino import run


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        (([1], 0.9, 0.75, 2.5, 5), {"k": 2.0}),
        (([1, 2, 3], 0.9, 0.75, 2.0, 3), {"axis": (2, 3)}),
        (([2, 3], 0.9, 0.75, 2.0, 4), {"size": 4, "alpha": 0.9}),
    ],
    ids=["a truncated bias", "three axes", "an even window on 16 channels"],
)
def test_openvino(openvino, sample, close, given, changes):
    x, _ = sample((2, 16, 6, 7))
    axes, *constants = given
    y = run(openvino, lambda p: openvino.opset1.lrn(p, np.array(axes), *constants), x)
    close(lrnjax.local_response_norm(x, **conventions.openvino(*given) | changes), y)
