"""Makes the kernels treat small cases as they do large ones."""

from kvferry.kernels import cpu_pair


def share_every_call(monkeypatch):
    """Two threads share even the smallest call, in parts of 64 bytes."""
    monkeypatch.setattr(cpu_pair, "LEAST_BYTES", 0)
    monkeypatch.setattr(cpu_pair, "PART_BYTES", 64)


def share_walk(kernels, walk, lanes):
    """Have paired kernels call `walk(first_lane, stop_lane)` as they would a compiled loop, which can't be paused."""
    kernels._cover(walk, lanes, cpu_pair.LEAST_BYTES)


def set_busy_programs(monkeypatch, count):
    """How many Triton programs keep a GPU busy. With few, each takes several steps of a wide row."""
    monkeypatch.setattr("kvferry.kernels.triton_tiles.BUSY_PROGRAMS", count)
