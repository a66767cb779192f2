"""The L2 kernel in Pallas's GPU interpreter, and the memory that each of its blocks reaches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lrnjax._core.op import Target
from lrnjax._ops.l2 import pallas, xla
from lrnjax._ops.l2.op import L2
from tests import oracle
from tests.gpu.interpreter import assert_no_race, checking_interpreter, run_on_cpu

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


@pytest.fixture
def run(capfd, caplog):
    """y, the norm and dx."""

    def run(op, x, g, backend=pallas):
        options = {"target": Target("cuda")}
        if backend is pallas:
            options["interpret"] = checking_interpreter()

        def both(x, g):
            y, residuals = backend.forward(op, x, save=True, **options)
            return (
                y,
                *residuals,
                backend.backward(op, x, residuals, g, wrt=frozenset(), **options)[1],
            )

        results = run_on_cpu(both, x, g)
        assert_no_race(capfd, caplog)
        return results

    return run


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((75, 96), (-1,), jnp.bfloat16),  # two blocks, and a ragged tail
        ((2, 96, 7, 11), (-3,), jnp.float32),
        ((2, 8, 8, 72), (-3, -2), jnp.float16),
        ((3, 5), (-1,), jnp.float32),  # padded channels
    ],
)
def test_against_the_oracle(run, shape, axes, dtype):
    x, g = oracle.random(shape, dtype), oracle.random(shape, dtype, seed=1)
    results = run(L2(axes, 1e-12), x, g)
    assert [v.dtype for v in results] == [dtype, jnp.float32, dtype]
    for actual, expected in zip(results, oracle.l2_all(x, g, axis=axes), strict=True):
        oracle.assert_close(actual, expected)


@pytest.mark.parametrize("epsilon", [0.0, 1e-12])
def test_every_magnitude_keeps_its_digits(run, epsilon):
    magnitudes = np.float32([1e-35, 1e-25, 1e-14, 1e-10, 1, 1e13, 1e25, 1e32])[:, None]
    x, g = oracle.random((8, 16)) * magnitudes, oracle.random((8, 16), seed=1)
    results = run(L2((-1,), epsilon), x, g)
    for actual, expected in zip(results, oracle.l2_all(x, g, epsilon=epsilon), strict=True):
        for row in range(len(x)):
            oracle.assert_close(np.asarray(actual)[row], expected[row])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_zeros_nan_and_inf_are_as_in_xla(run, dtype):
    x, g = oracle.random((16, 8), dtype), oracle.random((16, 8), dtype, seed=1)
    x[0], x[1, 2], x[2, 3], x[3] = 0, np.nan, np.inf, 6e4
    op = L2((-1,), 1e-12)
    for actual, expected in zip(run(op, x, g), run(op, x, g, xla), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3 if dtype == jnp.float16 else 1e-4)


class Memory:
    """Stands for an array in device memory, and records which blocks reach each element."""

    def __init__(self, array, tile):
        self.at, self.tile, self.block = self, tile, None
        self.offsets = np.arange(array.size).reshape(array.shape)
        self.owner = np.full(array.size, -1)

    def __getitem__(self, index):
        part = self.offsets
        for axis, i in reversed(list(enumerate(index))):
            if not isinstance(i, slice):
                i = np.arange(i.start, i.start + i.size) if hasattr(i, "start") else i
                assert np.min(i) >= 0
                part = part.take(i, axis)  # raises past the end
        if self.offsets.ndim == 3:  # the norm is written one element at a time
            assert not (part[:, :: self.tile.vector] % self.tile.vector).any()
        assert np.isin(self.owner[part], (-1, self.block)).all()
        self.owner[part] = self.block


def test_each_element_is_reached_by_one_block_in_aligned_vectors(monkeypatch):
    from lrnjax._ops.l2 import pallas_kernel as module

    def call(body, operands, types, *, blocks, **_):
        sources, results = ([Memory(v, tile) for v in vs] for vs in (operands, types))
        for block in range(blocks):
            for memory in sources + results:
                memory.block = block
            body(np.int32(block), sources, results)
        assert all((memory.owner >= 0).all() for memory in sources + results)
        checked.append(tile)
        return [jax.lax.empty(v.shape, v.dtype) for v in types]

    for owner, name, fake in [
        (module.kernel, "call", call),
        (module.kernel, "store", lambda *_: None),
        (module, "_normalize", lambda *_: np.zeros(2)),
        (module.plgpu, "load", lambda *_, **__: None),
        (module.pl, "when", lambda _: lambda _: None),
        (jax.lax, "fori_loop", lambda a, b, f, _: [f(i, None) for i in range(a, b)]),
        (jax.lax, "div", np.floor_divide),
        (jax.lax, "rem", np.fmod),
        (jnp, "minimum", np.minimum),
    ]:
        monkeypatch.setattr(owner, name, fake)

    rng, op, checked = np.random.default_rng(0), L2((-2,), 0.0), []
    for turn in range(60):
        outer, channels, inner = (int(n ** rng.random()) for n in (4, 1000, 300))
        shape = (outer * inner, channels, 1) if turn % 2 else (outer, channels, inner)
        x = jax.ShapeDtypeStruct(shape, rng.choice(["float32", "bfloat16"]))
        tile = rng.choice(pallas.candidates(op, x))
        jax.eval_shape(lambda x, t=tile: pallas.forward(op, x, save=True, target=None, tile=t), x)
    assert len(checked) == 60
