"""Runs one thread block: which of its threads go next, and when it has hung."""

from typing import Literal, NamedTuple

import numpy as np

from tests.ptx.emulator.faults import Fault, require
from tests.ptx.emulator.registers import THREADS, WARP, Threads
from tests.ptx.emulator.shared_memory import SharedMemory

_MAX_STEPS = 10**6  # for the threads of one runner; far more than any kernel takes


class Schedule(NamedTuple):
    """What a GPU leaves open. A right kernel gives the same bits under every schedule."""

    warps: tuple[int, ...] | None  # the first that can go on runs until it waits; None: all in step
    garbage: Literal["nan", "random"]  # in fresh registers


class ThreadBlock:
    def __init__(self, kernel, index, device, shared_bytes, schedule):
        self.kernel = kernel
        self.index = index
        self.device = device
        self.schedule = schedule
        self.random = np.random.default_rng(index)
        self.shared = SharedMemory(shared_bytes)
        self.at_barrier = 0  # threads

    def garbage(self, size):
        if self.schedule.garbage == "nan":
            return np.full(size, 255, np.uint8)
        return self.random.integers(0, 256, size, np.uint8)

    def arrive_at_barrier(self, threads):
        """Returns a function that says whether every thread has arrived."""
        epoch = self.shared.epoch
        self.at_barrier += threads
        if self.at_barrier == THREADS:
            self.at_barrier = 0
            self.shared.epoch += 1
        return lambda: self.shared.epoch > epoch

    def run(self):
        ids = np.arange(THREADS)
        warps = self.schedule.warps
        groups = [ids] if warps is None else ids.reshape(-1, WARP)[list(warps)]
        runners = [_Runner(Threads(self, group), self.kernel.steps) for group in groups]
        try:
            while any(runner.ready or runner.waiting for runner in runners):
                require(any(runner.run() for runner in runners), "deadlock")
        except Fault as fault:
            fault.add_note(f"in thread block {self.index}, with {self.schedule}")
            raise


class _Runner:
    """Moves some threads through the code. Those furthest behind go first, so that they rejoin."""

    def __init__(self, threads, steps):
        self.threads = threads
        self.steps = steps
        self.steps_taken = 0
        self.ready = {0: threads.everyone}  # masks, by the index of their next step
        self.waiting = []  # of (index, mask, may_go_on)

    def run(self):
        """Until every thread waits or has ended. Returns whether any moved."""
        waiting, self.waiting = self.waiting, []
        for index, mask, may_go_on in waiting:
            if may_go_on():
                self._join(index, mask)
            else:
                self.waiting.append((index, mask, may_go_on))
        moved = bool(self.ready)
        while self.ready:
            index = min(self.ready)
            self._run_straight(index, self.ready.pop(index))
            require(self.steps_taken < _MAX_STEPS, "the thread block does not end")
        return moved

    def _run_straight(self, index, mask):
        """Until some of these threads branch, wait or end, or they catch up with others."""
        next_ready = min(self.ready, default=None)
        while index != next_ready:
            guard, action, target, text = self.steps[index]
            index += 1
            self.steps_taken += 1
            active = mask & guard(self.threads) if guard else mask
            if guard and not active.any():
                continue
            if action:
                try:
                    may_go_on = action(self.threads, active)
                except Fault as fault:
                    fault.add_note(f"at {text}")
                    raise
                if may_go_on is None:
                    continue
                self.waiting.append((index, active, may_go_on))
            elif target is not None:
                self._join(target, active)
            mask = mask & ~active
            break
        self._join(index, mask)

    def _join(self, index, mask):
        if mask.any():
            mask = mask | self.ready.get(index, False)
            self.ready[index] = self.threads.everyone if mask.all() else mask
