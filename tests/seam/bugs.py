"""Plants a bug in the protocol or the prefix cache, for a test to show that it would be noticed."""

from kvferry.engine import PrefixCache
from kvferry.engine.index import Recorded
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier, tally
from kvferry.engine.protocol.group.settle import Settlement
from kvferry.engine.protocol.messages import Decision
from kvferry.engine.protocol.node import Node
from kvferry.engine.protocol.receive import part
from kvferry.engine.protocol.receive.fetch import PeerFetch
from kvferry.engine.protocol.receive.inbound import InboundTransfer
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.engine.protocol.receive.part import Part
from kvferry.engine.protocol.receive.receive import Receive
from kvferry.engine.protocol.send.chunks import ChunkScheduler
from kvferry.engine.protocol.transfer import Transfer


def check_nothing(monkeypatch):
    """Receivers check neither digests, nor coverage, nor totals."""
    for owner, name in (Ledger, "clean"), (Ledger, "record"), (PeerFetch, "adds_up"):
        monkeypatch.setattr(owner, name, lambda *_: True)


def check_coverage_by_totals(monkeypatch):
    """A row that is written twice makes up for one that is not written."""
    monkeypatch.setattr(Ledger, "covered", lambda self: self._writes.sum() == len(self._writes))


def check_no_digest(monkeypatch):
    """Whatever was written counts as what was attested."""

    def record(self, rows, expected, seen):
        original(self, rows, expected, seen)
        self._expected[:] = self._seen
        return True

    original = Ledger.record
    monkeypatch.setattr(Ledger, "record", record)


def decide_alone(monkeypatch):
    """Each receiving rank makes its group's decision from its own ballot."""

    def vote(self, key, ballot, remaining_s):
        if key.role == "send":
            return original(self, key, ballot, remaining_s)
        return self.on_decision(Decision(key, next(self._numbers), *tally(key, {0: ballot}, 1)))

    original = Barrier.vote
    monkeypatch.setattr(Barrier, "vote", vote)


def accept_old_attempts(monkeypatch):
    """A frame of any attempt counts for the latest."""
    original = Receive._open_fetch
    monkeypatch.setattr(Receive, "_open_fetch", lambda self, rank, attempt: original(self, rank, self._attempt))


def finish_before_copies(monkeypatch):
    """A transfer ends without waiting for its copies to stop."""

    def stop_copies(self):
        self.copies = 0
        self._after_copies()

    monkeypatch.setattr(Transfer, "_stop_copies", stop_copies)


def reserve_no_staging(monkeypatch):
    """Any link may take any of a sender's staging."""
    monkeypatch.setattr(
        ChunkScheduler, "_room_bytes", lambda self, stream: 2 * self.staging[stream.fetch.area].size_bytes
    )


def skip_the_vote(monkeypatch):
    """Each rank takes its own finding for its group's verdict."""
    monkeypatch.setattr(Barrier, "vote", lambda self, key, ballot, _: self.abandon(key, ballot.outcome))


def raise_on_advance(monkeypatch):
    """The protocol raises ZeroDivisionError, as it would for a broken invariant."""
    monkeypatch.setattr(Node, "advance", lambda *_: 1 / 0)


def commit_without_verdict(monkeypatch):
    """Prefix caches admit the whole prompt, whatever the verdict says."""
    monkeypatch.setattr(
        PrefixCache, "commit", lambda cache, extent, _: cache.commit_computed(extent, start=0, end=len(extent.tokens))
    )


def vouch_for_any_block(monkeypatch):
    """What a rank reads from its cache is not compared with the digests that were recorded."""
    monkeypatch.setattr(Recorded, "differing", lambda *_: [])


def trust_earlier_parts(monkeypatch):
    """After a failed check, a fetch does not read back what earlier sources gave."""
    monkeypatch.setattr(Part, "suspect", property(lambda _: False, lambda *_: None), raising=False)


def trust_reused_rows(monkeypatch):
    """After a failed check, a receive still counts the rows that it copied from its own cache."""
    monkeypatch.setattr(Receive, "_doubts_reused", False)


def trust_cached_blocks(monkeypatch):
    """After a failed check, the cached blocks of the valid prefix are not read back."""
    monkeypatch.setattr(InboundTransfer, "_check_cached", lambda _: False)


def scrub_alone(monkeypatch):
    """Each rank drops only what it has found itself."""
    original = Settlement._close
    monkeypatch.setattr(Settlement, "_close", lambda self, number, tags: original(self, number, self._open[number]))


def record_messages(monkeypatch):
    """Returns a list that gains each message which any engine sends."""
    original, sent = Context.send, []
    monkeypatch.setattr(
        Context, "send", lambda self, link, message: (sent.append(message), original(self, link, message))
    )
    return sent


def read_by_tags(monkeypatch):
    """A reader has only the halves of the keys that a question shows, as a peer that was asked would."""
    original = part.keys_after
    monkeypatch.setattr(part, "keys_after", lambda *each: [key[:16] + bytes(16) for key in original(*each)])
