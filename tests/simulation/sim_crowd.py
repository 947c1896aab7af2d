"""One seed's run of promise 9: some peers freeze for ever, at any step, and the others' requests must verify."""

from sim_hosts import Call, Decode, Prefill, Request
from sim_model import MAX_TOKENS, Text
from sim_referee import Violation
from sim_world import Side, World

from kvferry.engine.protocol import limits
from kvferry.engine.protocol.messages import Role
from kvferry.transport.arena import Arena

_FREEZE_S = 0.05  # by which every peer that will freeze has
_HEALTHY_S = 0.5  # for a healthy request, which must not wait for a frozen peer's lease or deadline
_SMALLEST_CHUNK_BYTES = 256


class Crowd(World):
    def __init__(self, seed, *, trace=False):
        super().__init__(seed, trace=trace)
        self.chunk_faults = self.twin_faults = self.copy_faults = self.frame_faults = 0
        self._mishaps, self.lease_s = (), 1.0
        self.staging_areas = (self.pick(self.staging_areas),)  # so that all peers compete for the same

    def run(self):
        receivers = [Side(self, f"D{n}-", (1, 1)) for n in range(self.pick((1, 3, 9, 64)))]
        senders = [Side(self, f"P{n}-", self.pick(((1, 1), (4, 1)))) for n in range(self.pick((0, 1, 3)))]
        for side in *self._sides, *receivers, *senders:
            for rank in range(len(side.processes)):
                side.boot(rank)
                self._shrink_staging(side.processes[rank].node.server.chunks)
        self._ask_and_freeze(receivers, senders)
        self.drain(until_s=_FREEZE_S)
        text = self._text()
        self._submit(Request("healthy", text, text, must_verify=True), 0)
        self.drain(until_s=_FREEZE_S + _HEALTHY_S)
        if any(key.id == "healthy" for side in self._sides for process in side.processes for key in process.calls):
            raise Violation(f"isolation: a healthy request waits for {len(receivers) + len(senders)} frozen peers")
        self.drain()
        self._judge(self.referee.all_ended)
        self._judge(self.referee.nothing_leaked)
        self.counts["fault: frozen for ever"] += len(receivers) + len(senders)
        return self.counts

    def _shrink_staging(self, chunks):
        """In proportion to the simulator's rows."""
        chunks.reserve_bytes = limits.RESERVED_LINKS * _SMALLEST_CHUNK_BYTES
        chunks.staging = {area: Arena(2048 + chunks.reserve_bytes, first_byte=0) for area in chunks.staging}

    def _ask_and_freeze(self, receivers, senders):
        text = Text(list(range(MAX_TOKENS)))
        requests = [Request(f"to {side.name}", text, text) for side in receivers]
        self.prefill.each(0, _offer_to_all, requests)
        for side, request in zip(receivers, requests, strict=True):
            side.each(0, Decode, request)
        for side in senders:
            side.each(0, Prefill, request := Request(f"from {side.name}", text, text, source=side.address), request.id)
            self.decode.each(0, Decode, request)
        for side in *receivers, *senders:
            self.at(0.025 * self.random(), self.pick(side.processes).freeze, None)


def _offer_to_all(process, requests):
    """From one copy of the prompt, which stays where it is."""
    first = Prefill(process, requests[0], requests[0].id)
    first.blocks = {}
    for request in requests[1:]:
        _SameBlocks(process, request, first.snapshot)


class _SameBlocks(Call):
    saving = False

    def __init__(self, process, request, snapshot):
        super().__init__(process, request, Role.SEND, request.id)
        self.snapshot = snapshot
        process.node.send(request.id, snapshot, len(snapshot.prompt), request.id.encode())

    def end(self, outcome):
        self.outcome = outcome
