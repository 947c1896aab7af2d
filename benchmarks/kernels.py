"""Time each kernel back end beside memcpy and torch's indexing, on the CPU or a GPU.

    python benchmarks/kernels.py [--device cuda] [--cases llama state] [--backends cpu reference] [--json]

Every case moves shuffled blocks between two pools that are twice the size of what is moved. The contenders take turns
within each round, so that a noisy spell falls on all of them. Each back end's bytes and digests are checked first.
"""

from __future__ import annotations

import argparse
import json
import mmap
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from kvferry.kernels.select import load
from kvferry.kernels.table import Kernels, Pages, Rows, Table

MIB = 1 << 20


@dataclass(frozen=True)
class KernelCase:
    about: str
    lanes: int = 64
    heads: int = 8
    source_heads: int = 8
    width: int = 256
    block_rows: int = 16
    call_blocks: int = 4
    layout: str = "NHD"

    @property
    def block_bytes(self) -> int:
        return self.lanes * self.block_rows * self.heads * self.width


CASES = {
    "llama": KernelCase("Llama-3-8B, 8 MiB calls"),
    "one-block": KernelCase("2 MiB calls", call_blocks=1),
    "half-heads": KernelCase("4 of 8 heads", heads=4, call_blocks=8),
    "narrow": KernelCase("128-byte heads", width=128, call_blocks=8),
    "hnd": KernelCase("HND pools", layout="HND"),
    "mla": KernelCase(
        "one 1,152-byte head", lanes=61, heads=1, source_heads=1, width=1152, block_rows=64, call_blocks=2
    ),
    "state": KernelCase(
        "48 heads of 64 KiB", lanes=4, heads=48, source_heads=48, width=65536, block_rows=1, call_blocks=1
    ),
}


def allocate(size_bytes: int, device: torch.device) -> torch.Tensor:
    """Random bytes, on huge pages where the host has them."""
    if device.type == "cpu":
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        data = torch.from_numpy(np.frombuffer(memory, np.uint8))
    else:
        data = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    noise = torch.randint(256, (MIB + 1,), dtype=torch.uint8, device=device)  # an odd period, so that blocks differ
    for part in data.split(len(noise)):
        part.copy_(noise[: len(part)])
    return data


class ShuffledPool:
    """A view [lane, block, row, head, word] of some memory, its table, and a shuffled half of its blocks."""

    def __init__(self, memory: torch.Tensor, case: KernelCase, heads: int, moved_blocks: int) -> None:
        words, blocks = case.width // 8, 2 * moved_blocks
        inner = (case.block_rows, heads) if case.layout == "NHD" else (heads, case.block_rows)
        view = memory.view(torch.int64)[: case.lanes * blocks * case.block_rows * heads * words]
        view = view.view(case.lanes, blocks, *inner, words)
        self.view = (view if case.layout == "NHD" else view.transpose(2, 3))[:, :, :, : case.heads]
        lanes = [
            [lane.data_ptr(), *(8 * stride for stride in lane.stride()), case.heads, words, 8, index << 48]
            for index, lane in enumerate(self.view)
        ]
        bounds = memory.data_ptr(), memory.data_ptr() + len(memory)
        self.table = Table(np.array(lanes), block_rows=case.block_rows, block_count=blocks, bounds=bounds, owner=memory)
        ids = torch.randperm(blocks)[:moved_blocks]
        self.calls = [Pages(self.table, part.numpy()) for part in ids.split(case.call_blocks)]
        self.indices = ids.to(memory.device).split(case.call_blocks)


class KernelWork:
    """One case, and the ways to do it. Each yields after a call, where an engine would wait for the device."""

    def __init__(self, case: KernelCase, memory: list[torch.Tensor], moved_bytes: int) -> None:
        blocks = max(1, moved_bytes * case.heads // case.source_heads // case.block_bytes)
        self.size_bytes = blocks * case.block_bytes
        self.memory = memory
        self.source = ShuffledPool(memory[0], case, case.source_heads, blocks)
        self.target = ShuffledPool(memory[1], case, case.heads, blocks)
        step, stop = case.call_blocks * case.block_rows, blocks * case.block_rows
        self.rows = [Rows(start, min(start + step, stop), case.block_rows) for start in range(0, stop, step)]
        ring = allocate(case.call_blocks * case.block_bytes, memory[0].device)
        packed = self.source.table.packed(step, address=ring.data_ptr(), size_bytes=len(ring), owner=ring)
        self.staging = Pages(packed, np.zeros(1, np.int64))

    def memcpy(self) -> Iterator[object]:
        source, target = (memory[: self.size_bytes] for memory in self.memory)
        yield target.copy_(source) if source.is_cuda else np.copyto(target.numpy(), source.numpy())

    def torch_indexing(self) -> Iterator[object]:
        for source, target in zip(self.source.indices, self.target.indices, strict=True):
            self.target.view[:, target] = self.source.view[:, source]  # index_select would copy a strided pool whole
            yield None

    def digest(self, kernels: Kernels) -> Iterator[object]:
        return map(kernels.digest, self.source.calls, self.rows)

    def gather(self, kernels: Kernels) -> Iterator[object]:
        return map(kernels.gather, self.source.calls, [self.staging] * len(self.rows), self.rows)

    def scatter(self, kernels: Kernels, readback: bool) -> Iterator[object]:
        return map(partial(kernels.scatter, readback=readback), self.source.calls, self.target.calls, self.rows)

    def check(self, kernels: Kernels, wait: Callable[[], None]) -> None:
        source, target = self.source.indices[0], self.target.indices[0]
        results = []
        for calls in (self.digest(kernels), self.scatter(kernels, False), self.scatter(kernels, True)):
            self.target.view[:, target] = 0
            digests = next(calls)
            wait()
            results.append(np.array(digests))
            if len(results) > 1 and not torch.equal(self.source.view[:, source], self.target.view[:, target]):
                raise SystemExit(f"{kernels.name} copied the wrong bytes")
        if not (np.array(results) == results[0]).all():
            raise SystemExit(f"{kernels.name} gave digests that disagree")


def measure(work: KernelWork, backends: list[Kernels], rounds: int, wait: Callable[[], None]) -> dict[str, list[float]]:
    """GB/s in each round, by contender."""
    contenders: dict[str, Callable[[], Iterator[object]]] = {"memcpy": work.memcpy, "torch": work.torch_indexing}
    for kernels in backends:
        work.check(kernels, wait)
        contenders[f"{kernels.name} digest"] = partial(work.digest, kernels)
        contenders[f"{kernels.name} gather"] = partial(work.gather, kernels)
        contenders[f"{kernels.name} scatter"] = partial(work.scatter, kernels, False)
        contenders[f"{kernels.name} readback"] = partial(work.scatter, kernels, True)
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            began = time.perf_counter()
            for _ in run():
                wait()
            speeds[name].append(work.size_bytes / (time.perf_counter() - began) / 1e9)
    return {name: values[1:] for name, values in speeds.items()}  # the first round warms up


def describe(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
        hardware = names[0].partition(": ")[2] if names else platform.machine()
    packages = {name: version(name) for name in ("torch", "triton", "numba", "numpy")}
    return {"hardware": hardware, "python": platform.python_version(), **packages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backends", nargs="+", default=["auto"], choices=["auto", "cpu", "triton", "reference"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--mib", type=int, default=512, help="how much each contender moves in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.mib < 1 or args.rounds < 1:
        parser.error("--mib and --rounds must be at least 1")
    try:
        backends = [load(name, args.device) for name in args.backends]
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    torch.set_num_threads(1)  # as the kernels use
    wait = torch.cuda.current_stream(args.device).synchronize if args.device.type == "cuda" else lambda: None
    memory = [allocate(2 * max(args.mib, 12) * MIB, args.device) for _ in range(2)]  # 12 MiB is the largest block
    results = {
        name: measure(KernelWork(CASES[name], memory, args.mib * MIB), backends, args.rounds, wait)
        for name in args.cases
    }

    if args.json:
        print(json.dumps({"machine": describe(args.device), "gb_per_s": results}, indent=2))
        return
    print(", ".join(f"{key} {value}" for key, value in describe(args.device).items()))
    print(f"GB/s: median (lowest-highest) of {args.rounds} rounds\n")
    columns = list(results[args.cases[0]])
    print("| Case | " + " | ".join(columns) + " |\n" + "|---" * (1 + len(columns)) + "|")
    for name, speeds in results.items():
        cells = (f"{statistics.median(v):.3g} ({min(v):.3g}-{max(v):.3g})" for v in speeds.values())
        print(f"| {CASES[name].about} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
