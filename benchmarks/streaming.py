"""What a transfer adds to the time to first token, with and without streaming.

    python -m benchmarks.streaming [--only NAME ...] [--runs 5] [--chunks 8]

The clock runs from the end of prefill's last chunk, in one process, to the verdict in the other. The receive is posted
first in both cases. Prefill is a sleep, as a GPU's work is for its host: each chunk takes 1.5 times its share of the
unstreamed transfer. Every run's bytes are checked afterwards.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import statistics
import time

import numpy as np
import torch

from benchmarks.contenders.kvferry_engine import PRELOAD, SPEC
from benchmarks.network import isolate
from benchmarks.report import machine
from benchmarks.work import BLOCK_TOKENS, BLOCKS, CASES, HEADS, TIMEOUT_S, PoolContents, empty_layers
from kvferry.engine import Engine, Extent, KVPool
from kvferry.engine.cli.processes import MessagePipe, WorkerSet, receive_all

PATHS = {"shm": ("shm", False), "shm-wrapped": ("shm", True), "tcp": ("tcp", False)}  # the transport; host tensors?

_CASE = CASES["A"]
_TOKENS = list(range(_CASE.tokens))
_PREFILL_OVER_TRANSFER = 1.5
_SENDER_SEED, _RECEIVER_SEED = 1, 2


def make_engine(path: str, seed: int) -> Engine:
    transport, wrapped = PATHS[path]
    if wrapped:
        halves = (half for layer in empty_layers(HEADS) for half in layer)
        pool = KVPool.wrap(SPEC, {buffer.name: half for buffer, half in zip(SPEC.buffers, halves, strict=True)})
    else:
        pool = KVPool.allocate(SPEC, BLOCKS, BLOCK_TOKENS)
    PoolContents(seed).fill(list(pool.views.values()))
    return Engine(pool, transport=transport)


async def prefill(parent: MessagePipe, path: str, pipe: MessagePipe) -> None:
    torch.set_num_threads(1)
    async with make_engine(path, _SENDER_SEED) as engine:
        pipe.send(engine.address)
        while message := await pipe.receive_async():
            id, blocks, chunks, chunk_s = message
            sending = engine.send(id, Extent(_TOKENS, blocks, salt=b""), ready=0)
            for chunk in range(1, chunks + 1):
                await asyncio.sleep(chunk_s)
                sending.advance(len(_TOKENS) * chunk // chunks, meta=time.monotonic())
            await sending
    parent.send()


async def decode(parent: MessagePipe, path: str, pipe: MessagePipe, runs: int, chunks: int) -> None:
    torch.set_num_threads(1)
    sent = PoolContents(_SENDER_SEED)
    async with make_engine(path, _RECEIVER_SEED) as engine:
        source, ids = pipe.receive(), map(str, itertools.count())

        async def wait_s(sent_blocks: np.ndarray, blocks: np.ndarray, chunks: int = 1, chunk_s: float = 0.01) -> float:
            receiving = engine.receive(next(ids), Extent(_TOKENS, blocks, salt=b""), source=source)
            pipe.send([receiving.id, sent_blocks.tolist(), chunks, chunk_s])
            verdict = await receiving
            waited_s = time.monotonic() - verdict.meta
            if not verdict.verified or verdict.repairs:
                raise AssertionError(verdict)
            sent.check(list(engine.pool.views.values()), sent_blocks, blocks, first_head=0)
            return waited_s

        timings = []
        for half in np.split(np.arange(BLOCKS), 2):  # so that no timed run is the first to touch a page
            await wait_s(half, half)
        for run in range(runs):  # in turns, so that a change in the machine's speed hits both
            whole_s = await wait_s(*_CASE.blocks(2 * run))
            chunk_s = _PREFILL_OVER_TRANSFER * whole_s / chunks
            timings.append((whole_s, chunk_s, await wait_s(*_CASE.blocks(2 * run + 1), chunks, chunk_s)))
        pipe.send(None)
    parent.send(timings)


def measure(path: str, runs: int, chunks: int) -> str:
    one, other = MessagePipe.pair()
    with WorkerSet(preload=PRELOAD, cleanup_s=0) as workers:
        sender = workers.start(prefill, path, one, name="prefill")
        receiver = workers.start(decode, path, other, runs, chunks, name="decode")
        one.close()
        other.close()
        _, timings = receive_all([sender, receiver], TIMEOUT_S)
    whole_s, chunk_s, streamed_s = zip(*timings, strict=True)
    ratio = statistics.median(streamed_s) / statistics.median(whole_s)
    return (
        f"| {path} | {1e3 * statistics.median(chunk_s):.0f} | {spread(whole_s)} | {spread(streamed_s)} | {ratio:.2f} |"
    )


def spread(times_s: tuple[float, ...]) -> str:
    return f"{1e3 * statistics.median(times_s):.1f} ({1e3 * min(times_s):.1f} to {1e3 * max(times_s):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PATHS, default=list(PATHS), metavar="NAME", help=", ".join(PATHS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chunks", type=int, default=8)
    options = parser.parse_args()
    if min(options.runs, options.chunks) < 1:
        parser.error("--runs and --chunks must be at least 1")
    isolate()
    print("| Path | Prefill of a chunk, ms | Wait unstreamed, ms | Wait streamed, ms | Ratio |\n|---|" + "--:|" * 4)
    for path in options.only:
        print(measure(path, options.runs, options.chunks), flush=True)
    print(f"\n{_CASE.tokens:,} tokens, {_CASE.receiver_bytes >> 20} MiB, in {options.chunks} chunks. {machine()}.")


if __name__ == "__main__":
    main()
