"""Engines in processes of their own, which a test can place on a host, freeze or kill.

The processes fork from one server that has imported torch, so that starting one takes a moment and not seconds.
"""

import ctypes
import multiprocessing
import os
import time
from pathlib import Path

import seam.network
import torch
import torch.distributed as dist
from oracle import Truth
from support import SPEC, make_extent, make_pool, prompt

from kvferry.engine import BlockingEngine, RankGroup, Shard

_CLONE_NEWNET, _CLONE_NEWNS, _MS_PRIVATE_TREE = 0x40000000, 0x20000, 0x44000


class Worker:
    def meet(self, rank, size, store, **options):
        if not dist.is_initialized():
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        self.group = RankGroup.from_torch_distributed(**options)
        return self.group

    def minimum(self, value, **options):
        return self.group.minimum(value, **options)

    def open(self, rank, size, leader=None, silence_s=None, **options):
        if silence_s is not None:
            seam.network.give_up_silent_peers_after(silence_s)
        self.pool = make_pool(num_blocks=512, shard=Shard(rank, size), wrapped=True)
        group = RankGroup(rank, size, leader) if leader else None
        self.engine = BlockingEngine(self.pool, group=group, **options)
        self.transfers = {}

    def address(self):
        return self.engine.address

    def stats(self):
        return self.engine.stats()

    def send(self, id, length, ready=None):
        truth, extent = self._request(id, length)
        truth.write(self.pool, extent)
        self.transfers[id] = self.engine.send(id, extent, ready=ready), truth, extent

    def advance(self, id, tokens):
        self.transfers[id][0].advance(tokens)

    def receive(self, id, length, source):
        truth, extent = self._request(id, length)
        self.transfers[id] = self.engine.receive(id, extent, source=source), truth, extent

    def verdict(self, id):
        """Checks every admitted token against the oracle."""
        handle, truth, extent = self.transfers.pop(id)
        verdict = handle.result(60)
        assert truth.holds(self.pool, extent, verdict.verified_tokens)
        return verdict

    def close(self):
        self.engine.close()

    def _request(self, id, length):
        seed = int.from_bytes(id.encode()[-7:])
        return Truth(SPEC, length, seed), make_extent(self.pool, prompt(length, seed), seed=os.getpid())


def _enter(namespace_pid):
    """Move to a host's network. UCX finds devices in /sys, so that is mounted afresh, for this process alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path(f"/proc/{namespace_pid}/ns/net").open() as namespace:
        if libc.setns(namespace.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "can't enter the namespace")
    if libc.mount(None, b"/", None, _MS_PRIVATE_TREE, None) or libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None):
        raise OSError(ctypes.get_errno(), "can't mount /sys")


def _serve(pipe, namespace_pid, environment):
    if namespace_pid is not None:
        _enter(namespace_pid)
        os.environ.pop("UCX_NET_DEVICES", None)
    os.environ.update(environment)
    torch.set_num_threads(1)
    worker = Worker()
    while True:
        name, arguments, options = pipe.recv()
        try:
            pipe.send(getattr(worker, name)(*arguments, **options))
        except Exception as error:
            pipe.send(error)


class Ranks:
    """Calls a method of `Worker` in every process at once, and returns the list of results."""

    def __init__(self, hosts, **environment):
        """A process on each of these hosts. None is this one, where UCX is kept on loopback."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["kvferry.engine.api.blocking", "kvferry.kernels.cpu"])
        self.pipes, self.processes = [], []
        for host in hosts:
            near, far = context.Pipe()
            own = environment if host else {"UCX_NET_DEVICES": "lo", **environment}
            process = context.Process(target=_serve, args=(far, host and host.holder.pid, own), daemon=True)
            process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)

    def __getattr__(self, name):
        def call(*arguments, by_rank=None, **options):
            for rank, pipe in enumerate(self.pipes):
                place = {"rank": rank, "size": len(self.pipes)} if name in ("open", "meet") else {}
                pipe.send((name, arguments, place | options | (by_rank or {}).get(rank, {})))
            results = [pipe.recv() for pipe in self.pipes]
            for result in results:
                if isinstance(result, Exception):
                    raise result
            return results

        return call

    def agreed(self, id):
        first, *others = self.verdict(id)
        assert all(other == first for other in others), (first, others)
        return first

    def signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def kill(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def ferry(prefill, decode, id, length=1000):
    prefill.send(id, length)
    decode.receive(id, length, prefill.address()[0])
    return decode.agreed(id)


def half_streamed(prefill, decode, id):
    """A transfer of 4,000 tokens, of which 2,000 have arrived."""

    def received():
        return sum(stats["bytes_received"] for stats in decode.stats())

    wanted = received() + 2000 * SPEC.bytes_per_token
    prefill.send(id, 4000, ready=2000)
    decode.receive(id, 4000, prefill.address()[0])
    until(lambda: received() == wanted)


def until(condition, timeout_s=20):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "the condition did not come true"
        time.sleep(0.02)
