"""The instructions for barriers, fences and bulk copies.

One that makes its threads wait returns a function, which says when they may go on.
"""

import collections

from tests.h100.emulator.faults import NotModelled, require
from tests.h100.emulator.movement import require_warp
from tests.h100.emulator.registers import THREADS, WARP


def _for_each_thread(bind, operands):
    """`read(threads, mask)`: a tuple for each thread, of its addresses and 32-bit operands."""
    reads = [bind.address(v) if v[0] == "[" else bind.reader(v, "u32") for v in operands]
    return lambda threads, mask: zip(*[read(threads)[mask].tolist() for read in reads], strict=True)


def _for_all_threads(bind, operands):
    """`read(threads, mask)`: the one tuple that every thread has."""
    read = _for_each_thread(bind, operands)

    def read_one(threads, mask):
        distinct = set(read(threads, mask))
        require(len(distinct) == 1, "threads that wait for different things", NotModelled)
        return distinct.pop()

    return read_one


def _elect(bind, operands):
    write = bind.writer(operands[0].split("|")[1].strip())
    check = require_warp(bind, operands[1])

    def elect(threads, mask):
        check(threads, mask)
        write(threads, mask, threads.ids % WARP == 0)

    return elect


def _warp_barrier(bind, operands):
    return require_warp(bind, operands[0])  # a warp's threads run in step anyway


def _barrier(bind, operands):
    read = _for_all_threads(bind, operands)

    def wait(threads, mask):
        threads.require_whole_warps(mask)
        name, *count = read(threads, mask)
        require(count in ([], [THREADS]), "a barrier for part of a thread block", NotModelled)
        return threads.block.arrive_at_barrier(name, mask.sum())

    return wait


def _initialization_fence(bind, operands):
    """It is for other thread blocks of a cluster. Within one, a barrier must follow."""
    return lambda threads, mask: None


def _proxy_fence(bind, operands):
    return lambda threads, mask: threads.block.shared.fence(threads.ids[mask])


def _initialize(bind, operands):
    read = _for_each_thread(bind, operands)

    def initialize(threads, mask):
        for address, arrivals in read(threads, mask):
            threads.block.mbarriers.initialize(address, arrivals)

    return initialize


def _arrive(bind, operands, kind):
    """Threads with the same operands arrive together, which can only be stricter."""
    read = _for_each_thread(bind, operands[1:] if len(operands) == 3 else [operands[1], "1"])

    def arrive(threads, mask):
        for (address, number), count in collections.Counter(read(threads, mask)).items():
            mbarrier = threads.block.mbarriers[address]
            if kind == "expect_tx":
                mbarrier.update(arrivals=count, expected_bytes=count * number)
                continue
            if kind == "noComplete":
                require(mbarrier.arrivals_due > count * number, "noComplete completes a phase")
            mbarrier.update(arrivals=count * number)

    return arrive


def _complete(bind, operands):
    read = _for_each_thread(bind, operands)

    def complete(threads, mask):
        for address, size in read(threads, mask):
            threads.block.mbarriers[address].update(expected_bytes=-size)

    return complete


def _try_wait(bind, operands):
    """If the phase has not ended it times out, and the kernel's own loop must try again."""
    write = bind.writer(operands[0])
    read = _for_all_threads(bind, operands[1:3])

    def try_wait(threads, mask):
        address, parity = read(threads, mask)
        mbarrier = threads.block.mbarriers[address]
        ended = mbarrier.try_wait(threads.ids[mask], parity)
        write(threads, mask, threads.everyone & ended)
        return None if ended else lambda: mbarrier.has_ended(parity)

    return try_wait


def _bulk_copy(bind, operands, destination):
    read = _for_each_thread(bind, ["%tid.x", *operands])

    def start(threads, mask):
        copies = threads.block.copies
        for arguments in read(threads, mask):
            (copies.send if destination == "global" else copies.fetch)(*arguments)

    return start


def _commit_group(bind, operands):
    return lambda threads, mask: threads.block.copies.commit(threads.ids[mask])


def _wait_group(bind, operands):
    unfinished = int(operands[0])
    return lambda threads, mask: threads.block.copies.wait(threads.ids[mask], unfinished)


_SHARED = r"shared(?:::cta)?"
_MBARRIER = rf"(?:\.release|\.acquire)?(?:\.cta)?\.{_SHARED}\.b64"

DECODERS = {
    r"elect\.sync": _elect,
    r"bar\.warp\.sync": _warp_barrier,
    r"bar\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?": _barrier,
    r"fence\.mbarrier_init\.release\.cluster": _initialization_fence,
    rf"fence\.proxy\.async(?:\.{_SHARED})?": _proxy_fence,
    rf"mbarrier\.init{_MBARRIER}": _initialize,
    rf"mbarrier\.arrive(?:\.(expect_tx|noComplete))?{_MBARRIER}": _arrive,
    rf"mbarrier\.complete_tx{_MBARRIER}": _complete,
    rf"mbarrier\.try_wait\.parity{_MBARRIER}": _try_wait,
    r"cp\.async\.bulk\.(shared)(?:::cta)?\.global\.mbarrier::complete_tx::bytes": _bulk_copy,
    rf"cp\.async\.bulk\.(global)\.{_SHARED}\.bulk_group": _bulk_copy,
    r"cp\.async\.bulk\.commit_group": _commit_group,
    r"cp\.async\.bulk\.wait_group(?:\.read)?": _wait_group,
}
