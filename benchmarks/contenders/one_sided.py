"""NIXL and Mooncake, which move lists of equal pieces between registered memories, and verify nothing."""

from __future__ import annotations

import importlib
import importlib.util
import time
from typing import Any

import numpy as np

from benchmarks.contenders.base import Contender, Packer, layer_pages
from benchmarks.work import BLOCK_TOKENS, BLOCKS, HEAD_BYTES, HEADS, LAYERS, TIMEOUT_S


def nixl_module() -> str | None:
    return next(filter(importlib.util.find_spec, ["nixl_cu13", "nixl_cu12", "nixl"]), None)


class OneSided(Contender):
    """Each side numbers its pieces. Settings: `write` (else read), and `pack` to gather a head slice before writing."""

    def register(self) -> list[Any]:
        """Exchange descriptions of the two sides' pieces, and return the tensors that they lie in."""
        self.writes, self.packs = self.settings.get("write", False), self.settings.get("pack", False)
        self.initiates = self.sends == self.writes
        # Unpacked, a slice of the heads is contiguous for one token only.
        self.per_page = BLOCK_TOKENS if self.case.heads < HEADS and not self.packs else 1
        self.piece_bytes = BLOCK_TOKENS * self.case.heads * HEAD_BYTES // self.per_page
        tensors, count = self.layers, 2 * BLOCKS * self.per_page
        if self.sends and self.packs:
            self.packer = Packer(self.layers, self.case.heads)
            self.dense = self.packer.empty(LAYERS, self.case.tokens // BLOCK_TOKENS)
            tensors, count = [self.dense], self.dense.nbytes // self.piece_bytes
        self.local = {"starts": [t.data_ptr() for t in tensors], "stride": tensors[0].nbytes // count, "count": count}
        self.remote = self.pipe.exchange(self.local)
        return tensors

    def pieces(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of this side's pieces and of the other's."""
        written = self._numbers(target)
        if self.packs:
            self.packer.pack(self.packer.index(source), 0, self.dense)
        read = np.arange(len(written), dtype=np.int32) if self.packs else self._numbers(source)
        return (read, written) if self.sends else (written, read)

    def _numbers(self, blocks: np.ndarray) -> np.ndarray:
        pages = np.add.outer(np.arange(LAYERS) * 2 * BLOCKS, layer_pages(blocks))
        return np.add.outer(pages * self.per_page, np.arange(self.per_page)).ravel().astype(np.int32)


class Nixl(OneSided):
    """Setting `polls`: no progress thread, and both sides spin instead."""

    async def connect(self) -> None:
        nixl = importlib.import_module(nixl_module() or "nixl")
        self.polls = self.settings.get("polls", False)
        config = nixl.nixl_agent_config(enable_prog_thread=not self.polls, enable_listen_thread=False, backends=[])
        self.agent = nixl.nixl_agent("prefill" if self.sends else "decode", config)
        self.agent.create_backend("UCX", {})
        self.agent.register_memory(self.register())
        metadata = self.pipe.exchange(self.agent.get_agent_metadata().hex())
        peer = self.agent.add_remote_agent(bytes.fromhex(metadata))
        if self.initiates:
            self.local_list = self._prepare("NIXL_INIT_AGENT", self.local)
            self.remote_list = self._prepare(peer, self.remote)

    def _prepare(self, agent: Any, side: dict[str, Any]) -> Any:
        runs = [(start, self.piece_bytes, 0, side["stride"], side["count"]) for start in side["starts"]]
        return self.agent.prep_xfer_dlist(agent, np.array(runs, dtype=np.uint64), "DRAM")

    async def next_message(self) -> Any:
        while self.polls and not self.initiates and not self.pipe.readable():
            for _ in range(100):
                self.agent.get_new_notifs()
        return self.pipe.receive()

    async def move(self, source: np.ndarray, target: np.ndarray) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        if self.initiates:
            local, remote = self.pieces(source, target)
            operation = "WRITE" if self.writes else "READ"
            handle = self.agent.make_prepped_xfer(
                operation, self.local_list, local, self.remote_list, remote, b"landed"
            )
            state = self.agent.transfer(handle)
            while state == "PROC" and time.monotonic() < deadline:
                state = self.agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(f"NIXL's transfer ended as {state}")
            handle.release()
        elif not self.sends:
            while not self.agent.get_new_notifs():
                if time.monotonic() > deadline:
                    raise TimeoutError("NIXL sent no notification")


class Mooncake(OneSided):
    """Setting `batch`: pieces in each call."""

    async def connect(self) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        _succeed(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        for tensor in self.register():
            _succeed(self.engine.register_memory(tensor.data_ptr(), tensor.nbytes))
        self.peer = self.pipe.exchange(f"127.0.0.1:{self.engine.get_rpc_port()}")

    async def move(self, source: np.ndarray, target: np.ndarray) -> None:
        if not self.initiates:
            if self.writes:
                self.pipe.receive()
            return
        local, remote = map(_addresses, (self.local, self.remote), self.pieces(source, target))
        call = self.engine.batch_transfer_sync_write if self.writes else self.engine.batch_transfer_sync_read
        batch = self.settings.get("batch", len(local))
        for start in range(0, len(local), batch):
            part = slice(start, start + batch)
            _succeed(call(self.peer, local[part], remote[part], [self.piece_bytes] * len(local[part])))
        if self.writes:
            self.pipe.send()


def _addresses(side: dict[str, Any], pieces: np.ndarray) -> list[int]:
    tensor, piece = np.divmod(pieces.astype(np.int64), side["count"])
    return (np.array(side["starts"])[tensor] + piece * side["stride"]).tolist()


def _succeed(status: int) -> None:
    if status:
        raise RuntimeError(f"Mooncake returned {status}")
