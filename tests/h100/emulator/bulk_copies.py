"""A thread block's asynchronous copies: fetches into shared memory, and sends out of it."""

import collections

import numpy as np

from tests.h100.emulator.faults import require


class BulkCopies:
    def __init__(self, device, shared, mbarriers, *, late):
        """A fetch lands at once, or if `late`, only when no thread can go on without it.

        A send reads at once, since a store to its bytes before it is awaited is a race anyway.
        """
        self.device = device
        self.shared = shared
        self.mbarriers = mbarriers
        self.late = late
        self.open_group = collections.defaultdict(list)  # by thread: the numbers of its sends
        self.groups = collections.defaultdict(list)  # by thread: such lists, oldest first

    def fetch(self, thread, destination, source, size, mbarrier_address):
        span = self._span(destination, source, size)
        data = self.device.load(thread, np.array([source]), size)[0]
        mbarrier = self.mbarriers[mbarrier_address]
        mbarrier.copies.append(self.shared.begin_fetch(thread, span))

        def land():
            self.shared.bytes[span] = data
            mbarrier.update(expected_bytes=-size)

        if self.late:
            mbarrier.postponed.append(land)
        else:
            land()

    def send(self, thread, destination, source, size):
        span = self._span(source, destination, size)
        self.open_group[thread].append(self.shared.begin_send(thread, span))
        self.device.store(thread, np.array([destination]), self.shared.bytes[None, span])

    def commit(self, threads):
        for thread in set(threads.tolist()) & {*self.open_group, *self.groups}:
            self.groups[thread].append(self.open_group.pop(thread, []))

    def wait(self, threads, unfinished):
        """Until at most that many of each thread's groups are unfinished."""
        for thread in set(threads.tolist()) & set(self.groups):
            while len(self.groups[thread]) > unfinished:
                self.shared.learn_complete([thread], self.groups[thread].pop(0))

    def _span(self, shared_address, device_address, size):
        aligned = shared_address % 16 == device_address % 16 == size % 16 == 0
        require(aligned, "misaligned bulk copy")
        return self.shared.span(shared_address, size)
