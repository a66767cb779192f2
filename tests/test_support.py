"""A refusal is a skip only where the call's arguments allow it, whatever its text says."""

import numpy as np
import pytest

import lrnjax
from tests.support import skip_if_refused

X = np.zeros((3, 4, 5, 6), np.float32)


@pytest.mark.parametrize(
    ("function", "must_run", "may_refuse"),
    [
        (lrnjax.local_response_norm, {"axis": (1, 2)}, {"axis": (1, 2, 3)}),
        (lrnjax.divisive_norm, {"weights": np.ones((3, 3))}, {"weights": np.ones((3, 3, 3))}),
        (lrnjax.l2_normalize, {"axis": (-1, 2)}, {"axis": (1, 3)}),
        (lrnjax.local_response_norm_pool, {"axis": 1}, {"axis": 0}),
    ],
)
def test_only_an_allowed_refusal_skips(function, must_run, may_refuse):
    for kwargs, outcome in [(must_run, ValueError), (may_refuse, pytest.skip.Exception)]:
        with (
            pytest.raises(BaseException) as raised,
            skip_if_refused("native", function, X, **kwargs),
        ):
            raise ValueError("its windows span at most 2 axes")
        assert raised.type is outcome
