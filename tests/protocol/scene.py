"""The simulator's world with no faults but those that a test scripts. Its referee still checks every promise."""

from sim_hosts import Decode, Prefill, Request
from sim_model import SPECS, Text
from sim_network import Network
from sim_world import Side, World

from kvferry.engine.protocol.messages import CODEC, Done, Result
from kvferry.transport.arena import Arena

SPEC_NAMED = {spec.model: spec for spec in SPECS}
ROW_BYTES = 64
CHUNK_BYTES = 16 * ROW_BYTES
"""From one rank to one rank, a prompt of 48 tokens is three chunks."""


class Scene(World):
    """`tamper(end, message)` returns what arrives in the place of a message sent from that end of a link.

    `script` lists faults by name. Each strikes once, at its first chance after the one before it.
    """

    def __init__(self, senders=1, receivers=1, *, tamper=None, script=(), spec="full", max_repairs=0, seed=0):
        super().__init__(seed)
        self.spec, self.max_repairs, self.chunk_bytes, self.lease_s = SPEC_NAMED[spec], max_repairs, CHUNK_BYTES, 2.0
        self.device_chunk_bytes = CHUNK_BYTES
        self.tamper, self.script = tamper or (lambda end, message: [message]), list(script)
        self.frame_faults, self._mishaps, self.network = 1, (), _Wire(self)
        self.prefill, self.decode = self._sides = Side(self, "P", (senders, 1)), Side(self, "D", (receivers, 1))
        self.sent = []
        for side in self._sides:
            for rank in range(len(side.processes)):
                side.boot(rank)
                chunks = side.processes[rank].node.server.chunks
                chunks.staging = {area: Arena(1 << 20) for area in chunks.staging}
                chunks.reserve_bytes = 0

    def fault(self, chance, kinds):
        return self.script.pop(0) if self.script and self.script[0] in kinds else None

    def request(self, id="r", tokens=48, **options):
        text = Text(list(range(tokens)), id[:1].encode())
        return Request(id, text, text, **options)

    def send(self, request, after_s=0.0):
        self.prefill.each(after_s, Prefill, request, request.id)

    def receive(self, request, after_s=0.0, ranks=None):
        for rank in range(len(self.decode.processes)) if ranks is None else ranks:
            process = self.decode.processes[rank]
            process.post(after_s, Decode, process, request)

    def deliver(self, end, message, after_s):
        end.far.process.post(after_s, end.far.process.heard, end.far, [message])

    def play(self):
        """Run until nothing is left to happen."""
        self.drain()
        self._judge(self.referee.all_ended)
        self._judge(self.referee.nothing_leaked)

    def transfer(self, **options):
        """One request from start to end, and the receivers' outcome."""
        request = self.request(**options)
        self.send(request)
        self.receive(request)
        self.play()
        return self.outcome(self.decode)

    def outcome(self, side, id="r"):
        """What every living rank that made the call got."""
        living = [process for process in side.processes if process.alive]
        [outcome] = {end.outcome for process in living for end in process.finished if end.key.id == id}
        return outcome


class _Wire(Network):
    def _mistreat(self, end, message):
        self._world.sent.append(message)
        return [each for frame in CODEC.encode(self._world.tamper(end, message)) for each in CODEC.decode(frame)]


def first_attempt(rewrite, sender=0):
    """A tamper that holds one sender's first answer back, then passes on `rewrite(results, done)`."""
    results = []

    def tamper(end, message):
        if type(message) not in (Result, Done) or message.attempt or end.process.config.rank != sender:
            return [message]
        if type(message) is Done:
            return rewrite(sorted(results, key=lambda result: result.start), message)
        results.append(message)
        return []

    return tamper
