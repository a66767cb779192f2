"""The instructions that several threads must reach together.

One that makes its threads wait returns a function, which says when they may go on.
"""

import numpy as np

from tests.ptx.emulator.faults import NotModelled, require
from tests.ptx.emulator.registers import WARP

_WHOLE_WARP = 2**WARP - 1
_SOURCE_LANE = {
    "up": np.subtract,
    "down": np.add,
    "bfly": np.bitwise_xor,
    "idx": lambda own, lane: own - own % WARP + lane,
}


def _require_warp(bind, members):
    """`check(threads, mask)` for an instruction that all of a warp's threads must reach."""
    read = bind.reader(members, "u32")

    def check(threads, mask):
        require(read(threads) == _WHOLE_WARP, "an instruction for part of a warp", NotModelled)
        threads.require_whole_warps(mask)

    return check


def _shuffle(bind, operands, mode):
    """A lane whose source would be outside the warp keeps its own value."""
    write = bind.writer(operands[0])
    value, distance, limit = (bind.reader(name, "u32") for name in operands[1:4])
    check = _require_warp(bind, operands[4])

    def shuffle(threads, mask):
        check(threads, mask)
        whole = limit(threads) == (0 if mode == "up" else WARP - 1)
        require(whole, "a shuffle in segments", NotModelled)
        own = np.arange(threads.size)
        source = _SOURCE_LANE[mode](own, distance(threads) % WARP)
        write(threads, mask, value(threads)[np.where(source // WARP == own // WARP, source, own)])

    return shuffle


def _vote(bind, operands):
    write, read = bind.writer(operands[0]), bind.reader(operands[1], "pred")
    check = _require_warp(bind, operands[2])

    def vote(threads, mask):
        check(threads, mask)
        write(threads, mask, read(threads).reshape(-1, WARP).all(1).repeat(WARP))

    return vote


def _barrier(bind, operands):
    require(operands == ["0"], "a barrier for part of a thread block", NotModelled)

    def wait(threads, mask):
        threads.require_whole_warps(mask)
        return threads.block.arrive_at_barrier(mask.sum())

    return wait


def _elect(bind, operands):
    """Pallas starts every kernel with one, from Hopper on."""
    write = bind.writer(operands[0].split("|")[1].strip())
    check = _require_warp(bind, operands[1])

    def elect(threads, mask):
        check(threads, mask)
        write(threads, mask, threads.ids % WARP == 0)

    return elect


def _initialization_fence(bind, operands):
    """Mosaic GPU starts every kernel with one, from Hopper on. There is nothing for it to order."""
    return lambda threads, mask: None


DECODERS = {
    r"shfl\.sync\.(up|down|bfly|idx)\.b32": _shuffle,
    r"vote\.sync\.all\.pred": _vote,
    r"elect\.sync": _elect,
    r"bar\.sync": _barrier,
    r"fence\.mbarrier_init\.release\.cluster": _initialization_fence,
}
