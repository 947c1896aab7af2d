"""The promises hold in every seed's world, and the referee notices when they don't."""

import shlex

import pytest
import seam.bugs
from sim_referee import Violation
from simulate import main, simulate, world

# A seed's world shifts whenever the protocol does, so what one finds is also staged in tests/protocol.
SEEDS = range(600)
FOUND_BUGS = [787, 1625, 2226, 3925, 13192, 15933, 43838, 72054]

FAULTS = (
    "cancel, close, crash, cut, damaged on disk, delay, drop, duplicate, evicted from disk, failed attach, "
    "failed copy, flipped bit, freeze, frozen for ever, garble, late call, missed call, other salt, reorder, replay, "
    "restart, shorter prompt, skip, skip and duplicate, slow copy, stray write, torn write, wrong total, "
    "dead source, slow source, slow store, evicted during a read, flipped in a cache"
)
ENDINGS = "verified repaired coverage content prompt_mismatch cancelled timeout expired peer_lost rank_lost miss"


def test_the_promises_hold_under_every_fault():
    counts, failures = simulate([*SEEDS, *FOUND_BUGS])
    assert not failures, "\n".join(failures)
    expected = [f"fault: {kind}" for kind in FAULTS.split(", ")] + [f"receive: {end}" for end in ENDINGS.split()]
    expected += "fetches that gained", "blocks_damaged", "blocks_evicted_in_read", "blocks dropped by a scrub"
    assert [name for name in [*expected, "cache hits", "cached prefixes read back"] if not counts[name]] == []


def test_a_seed_plays_out_the_same_way_twice(capsys):
    def trace():
        for seed in range(10):
            world(seed, trace=True).run()
        return capsys.readouterr().out

    assert trace() == trace() != ""


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (seam.bugs.check_coverage_by_totals, "wrong bytes: "),
        (seam.bugs.check_no_digest, "wrong bytes: "),
        (seam.bugs.decide_alone, "agreement: "),
        (seam.bugs.accept_old_attempts, "stale frame: "),
        (seam.bugs.finish_before_copies, "pages: "),
        (seam.bugs.vouch_for_any_block, "wrong bytes: "),
        (seam.bugs.scrub_alone, "agreement: "),
        (seam.bugs.reserve_no_staging, "isolation: "),
    ],
)
def test_a_planted_bug_is_caught_within_the_seeds_of_ci(plant, promise, monkeypatch):
    plant(monkeypatch)
    assert any(failure.startswith(f"Violation: {promise}") for seed in SEEDS for failure in simulate([seed])[1])


def test_a_failure_prints_a_command_that_replays_it(monkeypatch, capsys):
    seam.bugs.check_no_digest(monkeypatch)
    failure = next(failure for seed in SEEDS for failure in simulate([seed])[1])
    python, script, *arguments = shlex.split(failure.partition("Replay it with: ")[2])
    assert (python, script) == ("python", "tests/simulation/simulate.py")
    with pytest.raises(Violation) as replayed:
        main(arguments)
    assert failure.startswith(f"Violation: {replayed.value}\n")
    assert "Scatter" in capsys.readouterr().out
