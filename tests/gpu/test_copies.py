"""The bulk copies of every block, at full size.

The interpreter lets a copy be misaligned or run off its array, and lets two blocks write one
element. On a GPU the first two fault. So here a kernel's body runs once, with all the block
indices in one vector, and its copies are recorded instead of made.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.layers import LAYERS
from lrnjax._core.op import Target
from lrnjax._gpu.tiles import round_up
from lrnjax._ops.lrn import pallas
from lrnjax._ops.lrn.op import LRN, Window
from lrnjax._ops.lrn.pallas.tiles import Strip

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


@dataclasses.dataclass
class Memory:
    """Stands for an array or a shared buffer. `.at[index]` gives (self, first byte, bytes)."""

    shape: tuple
    dtype: object

    def __post_init__(self):
        self.at, self.written = self, []
        self.item = np.dtype(self.dtype).itemsize
        self.row = math.prod(self.shape[1:]) * self.item
        self.bytes = self.shape[0] * self.row

    def __getitem__(self, index):
        match index:
            case int():
                return self, index * self.row, self.row
            case (row, items):
                assert items.start + items.size <= self.shape[1]
                return self, row * self.row + items.start * self.item, items.size * self.item
        return self, np.asarray(index.start, np.int64) * self.row, index.size * self.row


@pytest.fixture
def check(monkeypatch):
    from lrnjax._gpu import blocks

    state = {}

    def copy(source, destination, arrived=None, may_overrun=False):
        active = state["active"]
        assert source[2] == destination[2] > 0
        for memory, start, size in (source, destination):
            start = np.broadcast_to(start, active.shape)[active]
            assert size % 16 == 0 and not (start % 16).any() and (start >= 0).all()
            if may_overrun and memory is source[0]:  # it is cut short, but must not be empty
                assert memory.bytes % 16 == 0 and (start < memory.bytes).all()
            else:
                assert (start + size <= memory.bytes).all()
        memory.written.append((start, start + size))
        if arrived is not None:
            assert size % 128 == 0
            arrived.append(active)

    def cond(predicate, if_true, if_false):
        everyone = state["active"]
        for state["active"], branch in [(predicate, if_true), (~predicate, if_false)]:
            branch()
        state["active"] = everyone

    def launch(body, operands, types, *, blocks, fetches, operand_buffers, result_buffers, **_):
        sources, results = ([Memory(v.shape, v.dtype) for v in vs] for vs in (operands, types))
        inputs = list(map(Memory, operand_buffers, [v.dtype for v in operands]))
        outputs = list(map(Memory, result_buffers, [v.dtype for v in types]))
        state["active"], arrived = np.ones(blocks, bool), []
        body(np.arange(blocks, dtype=np.int32), sources, results, inputs, outputs, arrived)

        assert (sum(arrived) == fetches).all()  # or the barrier would open early, or never
        state["shared"].append(sum(round_up(v.bytes, 1024) for v in inputs + outputs) + 1024)
        for result in results:
            starts, ends = (np.sort(np.concatenate(v)) for v in zip(*result.written, strict=True))
            assert starts[0] == 0 and ends[-1] == result.bytes
            assert (starts[1:] == ends[:-1]).all()  # each byte once
        return [jax.lax.empty(v.shape, v.dtype) for v in types]

    for name, fake in {"fetch": copy, "send": copy, "launch": launch}.items():
        monkeypatch.setattr(blocks, name, fake)
    monkeypatch.setattr(blocks, "compute", lambda *_: None)
    monkeypatch.setattr(blocks, "share_among_warps", lambda f, each: [f(*a) for a in each])
    # The index arithmetic runs in NumPy, in the same 32 bits.
    for module, name, fake in [
        (jax.lax, "cond", cond),
        (jax.lax, "rem", np.fmod),
        (jax.lax, "div", np.floor_divide),
        (jnp, "clip", np.clip),
    ]:
        monkeypatch.setattr(module, name, fake)

    def check(shape, dtype, size, tile=None):
        """Returns the most shared memory that one of the three kernels takes."""
        op, options = lrn(size), {"target": None, "tile": tile}

        def kernels(x):
            _, scale = pallas.forward(op, x, save=True, **options)
            for residuals in (scale, ()):
                pallas.backward(op, x, residuals, x, wrt=frozenset(), **options)

        state["shared"] = []
        jax.eval_shape(kernels, jax.ShapeDtypeStruct(shape, dtype))
        assert len(state["shared"]) == 3
        return max(state["shared"])

    return check


def lrn(size):
    return LRN((Window(-2, size // 2, (size - 1) // 2),), 1.0, 0.75, 1.0)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("batch", [1, 33, 64])
def test_real_layers(check, batch, dtype):
    for layer in LAYERS:
        if not layer.within:
            pixels = layer.height * layer.width
            check((batch, layer.channels, pixels), dtype, layer.size)
            check((batch * pixels, layer.channels, 1), dtype, layer.size)


def test_random_shapes_windows_and_tiles(check):
    rng, kinds = np.random.default_rng(0), set()
    for turn in range(80):
        outer, channels, inner, size = (int(n ** rng.random()) for n in (200, 300, 2000, 33))
        x = jax.ShapeDtypeStruct((outer, channels, inner), ("float32", "float16")[turn % 2])
        assert check(x.shape, x.dtype, size) <= 99 * 1024  # fits every supported GPU
        tile = rng.choice(pallas.tiles_to_try(lrn(size), x))
        check(x.shape, x.dtype, size, tile)
        kinds.add(type(tile))
    assert len(kinds) == 3


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("capability", "kilobytes"), [((9, 0), 227), ((12, 0), 99)])
def test_whatever_is_not_refused_fits_shared_memory(check, dtype, capability, kilobytes):
    target = Target("cuda", "a GPU", compute_capability=capability)

    def refused(channels):
        return bool(pallas.refusal(lrn(32), jax.ShapeDtypeStruct((3, channels, 1), dtype), target))

    most = next(n for n in range(1024, 2**16, 1024) if refused(n + 1024))
    assert 0.8 * kilobytes < check((3, most, 1), dtype, 32) / 1024 <= kilobytes
    assert check((4, 64, 3025), dtype, 32) / 1024 <= kilobytes


def test_the_largest_array(check):
    check((2**31 // (96 * 3025) - 1, 96, 3025), jnp.bfloat16, 2, Strip(8, 2048))
    check((2**31 // 96 - 2**10, 96, 1), jnp.bfloat16, 5)
