"""Barriers in shared memory, whose phases end when enough threads and bytes have arrived."""

from tests.h100.emulator.faults import require

_LIMIT = 2**20  # of each count


class Mbarrier:
    def __init__(self, shared, arrivals):
        self.shared = shared
        self.initialized_in = shared.epoch
        self.arrivals = arrivals  # in each phase
        self.arrivals_due = arrivals
        self.bytes_due = 0
        self.phase = 0
        self.awaited = False
        self.postponed = []  # functions that carry out the copies that are still on their way
        self.copies = []  # the numbers of this phase's copies
        self.earlier_copies = []

    def update(self, *, arrivals=0, expected_bytes=0):
        self.arrivals_due -= arrivals
        self.bytes_due += expected_bytes
        in_range = self.arrivals_due >= 0 and abs(self.bytes_due) < _LIMIT
        require(in_range, "an mbarrier's count is out of range")
        if self.arrivals_due == self.bytes_due == 0:
            require(not self.postponed, "an mbarrier's phase ends before its copies")
            self.phase += 1
            self.arrivals_due = self.arrivals
            self.earlier_copies += self.copies
            self.copies = []

    def has_ended(self, parity):
        return self.phase % 2 != parity

    def try_wait(self, threads, parity):
        ended = self.has_ended(parity)
        self.awaited = not ended
        if ended:
            self.shared.learn_complete(threads, self.earlier_copies)
        return ended


class Mbarriers:
    """Those of one thread block, by address."""

    def __init__(self, shared):
        self.shared = shared
        self.by_address = {}

    def initialize(self, address, arrivals):
        require(address % 8 == 0, "misaligned mbarrier")
        require(0 < arrivals < _LIMIT, "an mbarrier's count is out of range")
        self.shared.reserve_mbarrier(address)
        self.by_address[address] = Mbarrier(self.shared, arrivals)

    def __getitem__(self, address):
        mbarrier = self.by_address.get(address)
        ready = mbarrier is not None and mbarrier.initialized_in < self.shared.epoch
        require(ready, "use of an mbarrier that is not known to be initialized")
        return mbarrier

    def finish_an_awaited_copy(self):
        """Returns whether there was one."""
        for mbarrier in self.by_address.values():
            if mbarrier.awaited and mbarrier.postponed:
                mbarrier.postponed.pop()()
                return True
        return False
