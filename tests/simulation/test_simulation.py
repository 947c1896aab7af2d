"""The promises hold in every seed's world, and the referee notices when they don't."""

import shlex

import pytest
from sim_referee import Violation
from sim_world import World
from simulate import main, simulate

from kvferry.engine.protocol.group.barrier import Barrier, tally
from kvferry.engine.protocol.messages import Decision
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.engine.protocol.receive.receive import Receive
from kvferry.engine.protocol.transfer import Transfer

# A seed's world shifts whenever the protocol does, so what one finds is also staged in tests/protocol.
SEEDS = range(600)
FOUND_BUGS = [43838]

FAULTS = (
    "cancel, close, crash, cut, damaged on disk, delay, drop, duplicate, evicted from disk, failed attach, "
    "failed copy, flipped bit, freeze, garble, late call, missed call, other salt, reorder, replay, restart, "
    "shorter prompt, skip, skip and duplicate, slow copy, stray write, torn write, wrong total"
)
ENDINGS = "verified repaired coverage content prompt_mismatch cancelled timeout expired peer_lost rank_lost miss"


def test_the_promises_hold_under_every_fault():
    counts, failures = simulate([*SEEDS, *FOUND_BUGS])
    assert not failures, "\n".join(failures)
    expected = [f"fault: {kind}" for kind in FAULTS.split(", ")] + [f"receive: {end}" for end in ENDINGS.split()]
    assert [name for name in [*expected, "cache hits"] if not counts[name]] == []


def test_a_seed_plays_out_the_same_way_twice(capsys):
    def trace():
        for seed in range(10):
            World(seed, trace=True).run()
        return capsys.readouterr().out

    assert trace() == trace() != ""


def coverage_by_totals_only(patch):
    patch.setattr(Ledger, "covered", lambda self: self._writes.sum() == len(self._writes))


def no_digest_check(patch):
    record = Ledger.record
    patch.setattr(Ledger, "record", lambda self, rows, expected, seen: record(self, rows, seen, seen))


def a_rank_decides_alone(patch):
    def vote(self, key, ballot, remaining_s):
        if key.role == "send":
            return original(self, key, ballot, remaining_s)
        return self.on_decision(Decision(key, next(self._numbers), *tally(key, {0: ballot}, 1)))

    original = Barrier.vote
    patch.setattr(Barrier, "vote", vote)


def an_old_attempts_frame_is_accepted(patch):
    original = Receive._open_fetch
    patch.setattr(Receive, "_open_fetch", lambda self, rank, attempt: original(self, rank, len(self._attempts) - 1))


def a_handle_finishes_while_a_copy_runs(patch):
    def stop_copies(self):
        self.copies = 0
        self._after_copies()

    patch.setattr(Transfer, "_stop_copies", stop_copies)


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (coverage_by_totals_only, "wrong bytes: "),
        (no_digest_check, "wrong bytes: "),
        (a_rank_decides_alone, "agreement: "),
        (an_old_attempts_frame_is_accepted, "stale frame: "),
        (a_handle_finishes_while_a_copy_runs, "pages: "),
    ],
)
def test_a_planted_bug_is_caught_within_the_seeds_of_ci(plant, promise, monkeypatch):
    plant(monkeypatch)
    assert any(failure.startswith(f"Violation: {promise}") for seed in SEEDS for failure in simulate([seed])[1])


def test_a_failure_prints_a_command_that_replays_it(monkeypatch, capsys):
    no_digest_check(monkeypatch)
    failure = next(failure for seed in SEEDS for failure in simulate([seed])[1])
    python, script, *arguments = shlex.split(failure.partition("Replay it with: ")[2])
    assert (python, script) == ("python", "tests/simulation/simulate.py")
    with pytest.raises(Violation) as replayed:
        main(arguments)
    assert failure.startswith(f"Violation: {replayed.value}\n")
    assert "Scatter" in capsys.readouterr().out
