"""Counts the work that a piece of code does on this thread. Unlike its time, that is the same on every run."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Work:
    calls: int = 0
    allocated_bytes: int = 0
    """Summed over the calls. It shows what a count of calls can't: slices, copies, and input for a hash."""


@contextmanager
def metered():
    work, held = Work(), 0

    def count(frame, event, argument):
        nonlocal held
        now, peak = tracemalloc.get_traced_memory()
        work.calls += event in ("call", "c_call")
        work.allocated_bytes += max(0, peak - held)
        held = now
        tracemalloc.reset_peak()

    collecting = gc.isenabled()
    gc.disable()  # or other tests' finalizers would count
    tracemalloc.start()
    sys.setprofile(count)
    try:
        yield work
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
        if collecting:
            gc.enable()


def growth(small, large):
    return max(large.calls / small.calls, large.allocated_bytes / small.allocated_bytes)
