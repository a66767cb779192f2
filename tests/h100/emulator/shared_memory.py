"""A thread block's shared memory, which finds races whichever thread runs first.

An epoch is the time between two barriers of the whole thread block. Two threads race if they
reach one byte in one epoch, and either writes it. A thread races with a bulk copy unless it knows
that the copy is complete: it has waited for it, or passed a barrier after another thread did.
"""

import numpy as np

from tests.h100.emulator.faults import require
from tests.h100.emulator.registers import SHARED_BASE, THREADS

_SEVERAL = -1  # in place of a thread
# In place of a copy's number:
_NO_COPY = 0
_MBARRIER = 1  # never complete, so that any access to an mbarrier's bytes is a race


class SharedMemory:
    def __init__(self, garbage):
        """`garbage` is what it holds at first, from address 0."""
        self.bytes = garbage
        self.epoch = 1

        def for_each_byte():
            return np.zeros(len(garbage), np.int32)

        self.reader, self.read_in = for_each_byte(), for_each_byte()  # a thread, and an epoch
        self.writer, self.written_in = for_each_byte(), for_each_byte()
        self.fences_needed = for_each_byte()  # by its writer, before a copy may reach it
        self.fetched_by, self.sent_by = for_each_byte(), for_each_byte()  # the latest copies

        self.fences = np.zeros(THREADS, np.int32)  # how many each thread has passed
        self.fences_at_barrier = self.fences.copy()
        self.known_complete = np.zeros((2, THREADS), bool)  # by copy and thread
        self.known_complete[_NO_COPY] = True

    def load(self, threads, addresses, size):
        """A row of `size` bytes for each thread."""
        where, threads = self._bytes(addresses, size), threads[:, None]
        self._check_read(threads, where)
        read_before = self._read_by_others(threads, where)
        self.reader[where] = threads
        self.read_in[where] = self.epoch
        read_at_once = self.reader[where] != threads
        self.reader[where[read_before | read_at_once]] = _SEVERAL
        return self.bytes[where]

    def store(self, threads, addresses, rows):
        where, threads = self._bytes(addresses, rows.shape[1]), threads[:, None]
        self._check_write(threads, where)
        self.writer[where] = threads
        self.written_in[where] = self.epoch
        self.fences_needed[where] = self.fences[threads] + 1
        self.bytes[where] = rows
        require(self.bytes[where] == rows, "threads store different values at one address")

    def fence(self, threads):
        """`fence.proxy.async`: orders these threads' stores before later bulk copies."""
        self.fences[threads] += 1

    def pass_barrier(self):
        self.epoch += 1
        self.fences_at_barrier = self.fences.copy()
        self.known_complete |= self.known_complete.any(1, keepdims=True)

    def reserve_mbarrier(self, address):
        self.fetched_by[self.span(address, 8)] = _MBARRIER

    def begin_fetch(self, thread, span):
        """Returns the number of a new bulk copy into `span`."""
        self._check_write(thread, span)
        self._check_fenced(thread, span)
        self.fetched_by[span] = copy = self._new_copy()
        return copy

    def begin_send(self, thread, span):
        """Returns the number of a new bulk copy out of `span`."""
        require(self.written_in[span] > 0, "bulk copy of shared memory that no thread wrote")
        self._check_fenced(thread, span)
        self.sent_by[span] = copy = self._new_copy()
        return copy

    def learn_complete(self, threads, copies):
        self.known_complete[np.ix_(copies, threads)] = True

    def require_no_copy_in_flight(self):
        awaited = self.known_complete[_MBARRIER + 1 :].any(1)
        require(awaited, "the thread block ends with a bulk copy in flight")

    def span(self, address, size):
        self._check_bounds(address, address + size)
        return slice(address, address + size)

    def _bytes(self, addresses, size):
        self._check_bounds(addresses.min(), addresses.max() + size)
        return addresses[:, None] + np.arange(size)

    def _check_bounds(self, start, end):
        require(start >= SHARED_BASE and end <= len(self.bytes), "access outside shared memory")

    def _new_copy(self):
        self.known_complete = np.vstack([self.known_complete, np.zeros(THREADS, bool)])
        return len(self.known_complete) - 1

    def _read_by_others(self, threads, where):
        return (self.read_in[where] == self.epoch) & (self.reader[where] != threads)

    def _check_read(self, threads, where):
        written = (self.written_in[where] == self.epoch) & (self.writer[where] != threads)
        require(~written, "race with another thread's store")
        require(self.known_complete[self.fetched_by[where], threads], "race with a bulk copy in")

    def _check_write(self, threads, where):
        self._check_read(threads, where)
        require(~self._read_by_others(threads, where), "race with another thread's load")
        require(self.known_complete[self.sent_by[where], threads], "race with a bulk copy out")

    def _check_fenced(self, thread, span):
        """Each byte's writer has since passed a fence, and if it is another thread, a barrier."""
        seen = self.fences_at_barrier.copy()
        seen[thread] = self.fences[thread]
        fenced = seen[self.writer[span]] >= self.fences_needed[span]
        require(fenced, "no fence and barrier between a store and a bulk copy")
