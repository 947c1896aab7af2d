"""The Triton back end: on a GPU, or on host memory under Triton's interpreter."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl

from kvferry.kernels.table import (
    CALLS_IN_FLIGHT,
    MAX_BLOCKS,
    MAX_DIGESTS,
    MAX_LANES,
    Column,
    Digests,
    Pages,
    Rows,
    check,
)
from kvferry.kernels.triton_kernel import NUMBERS, move
from kvferry.kernels.triton_tiles import BUSY_PROGRAMS, INDEX_LIMIT, TILES, plan

_CALL_WORDS = 1 + 2 * MAX_LANES + 2 * (MAX_LANES * len(Column) + MAX_BLOCKS)
_DIGESTS_AT = len(TILES) * BUSY_PROGRAMS  # before them, each launch has room for the partial sums of split rows
_INTERPRETER = threading.Lock()  # it keeps its state in globals


class _HostBuffers:
    """One call's arguments and digests, which the device copies when it gets to that call."""

    def __init__(self, *, on_gpu: bool) -> None:
        self.call = torch.zeros(_CALL_WORDS, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self.digests = torch.zeros(MAX_DIGESTS, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        if on_gpu:
            self.finished = torch.cuda.Event()  # type: ignore[no-untyped-call]


class TritonKernels:
    """Every buffer is allocated and every variant compiled here, so that a call does neither."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        _check_mode(device)
        self._on_gpu = device.type == "cuda"
        with torch.inference_mode(False):  # or calls from outside that mode could not write to them
            self._call = torch.zeros(_CALL_WORDS, dtype=torch.int64, device=device)
            self._sums = torch.zeros(_DIGESTS_AT + MAX_DIGESTS, dtype=torch.int64, device=device)
            self._hosts = deque(_HostBuffers(on_gpu=self._on_gpu) for _ in range(CALLS_IN_FLIGHT))
        if self._on_gpu:
            with self._turn() as host:
                for tile in TILES:
                    move[1, 1, 1](self._call, self._sums, *[0] * len(NUMBERS), *tile)  # no rows, so it does nothing
            host.finished.synchronize()

    def digest(self, source: Pages, rows: Rows, *, by_head: bool = False) -> Digests:
        check(rows, source, by_head=by_head)
        return self._run(source, None, rows, readback=False, by_head=by_head)

    def gather(self, source: Pages, target: Pages, rows: Rows) -> Digests:
        return self.scatter(source, target, rows, readback=False)

    def scatter(self, source: Pages, target: Pages, rows: Rows, *, readback: bool, by_head: bool = False) -> Digests:
        check(rows, source, target, by_head=by_head)
        return self._run(source, target, rows, readback=readback, by_head=by_head)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[_HostBuffers]:
        """Sole use of the device's buffers, and of the host's that have been idle longest."""
        if not self._on_gpu:
            with _INTERPRETER:
                yield self._hosts[0]
            return
        host = self._hosts[0]
        with torch.cuda.device(self._call.device):
            host.finished.synchronize()  # free for a caller that has taken that call's digests
            self._hosts[-1].finished.wait()  # on the device, in case the last call was on another stream
            try:
                yield host
            finally:
                host.finished.record()
                self._hosts.rotate(-1)

    def _run(self, source: Pages, target: Pages | None, rows: Rows, *, readback: bool, by_head: bool) -> Digests:
        count, lane_count = rows.stop - rows.start, len(source.table.lanes)
        column_count = source.table.columns(by_head=by_head)
        if not count:
            return np.zeros((0, column_count), np.uint64)
        sides = [source] if target is None else [source, target]
        order, launches = plan(source.table, sides[-1].table)
        sizes = [side.first + count for side in sides] + [max(count * one.heads, one.width) for one in launches]
        if max(sizes) >= INDEX_LIMIT:
            raise ValueError(f"the Triton kernels take fewer than {INDEX_LIMIT} rows of a lane, and bytes of a row")

        # Only where the cells' edges fall matters, and these numbers put them in the same places in 32 bits.
        cell = min(rows.cell, count)
        phase = cell - min(rows.cell - rows.start % rows.cell, count)
        heads = source.table.lanes[:, Column.HEADS]
        columns = np.cumsum(heads) - heads if by_head else np.arange(lane_count)
        parts, places = [np.array([rows.start], np.int64), columns, order], []
        for table, blocks, first in sides:
            places.append((sum(map(len, parts)), min(table.block_rows, INDEX_LIMIT), first))
            parts += [table.lanes.ravel(), blocks]
        passes = [(*places[0], *places[-1], int(target is not None))]
        if readback:
            passes.append((*places[-1], *places[-1], 0))
        words, digest_count = sum(map(len, parts)), rows.cells * column_count

        with self._turn() as host:
            np.concatenate(parts, out=host.call.numpy()[:words])
            self._call[:words].copy_(host.call[:words], non_blocking=True)
            sums = self._sums[: _DIGESTS_AT + digest_count]
            for route in passes:
                sums.zero_()
                for number, launch in enumerate(launches):
                    offsets = 1 + lane_count + launch.first, number * BUSY_PROGRAMS, _DIGESTS_AT
                    numbers = *offsets, lane_count, column_count, by_head, count, cell, phase
                    # Triton refuses NumPy's integers, which a caller's rows may hold.
                    move[launch.grid(int(count))](self._call, self._sums, *map(int, numbers + route), *launch.tile)
            result = host.digests[:digest_count].copy_(sums[_DIGESTS_AT:], non_blocking=True)
            digests = result.numpy().view(np.uint64).reshape(-1, column_count)
            return digests if self._on_gpu else digests.copy()


def _check_mode(device: torch.device) -> None:
    """Triton fixes each function as compiled or interpreted when it is defined: its own library's, then ours."""
    compiled = [isinstance(function, triton.JITFunction) for function in (tl.sum, move)]
    if device.type == "cpu" and any(compiled):
        raise ValueError(
            "the 'triton' kernels reach CPU memory only under Triton's interpreter: "
            "set TRITON_INTERPRET=1 before triton is imported, or use the 'cpu' kernels"
        )
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"kernels for {device} were asked for, but torch finds no CUDA device")
    if device.type == "cuda" and not all(compiled):
        raise ValueError(f"Triton's interpreter cannot reach memory on {device}: unset TRITON_INTERPRET")
