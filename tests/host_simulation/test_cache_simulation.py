"""No request attends to a wrong row in any seed's world, and the toy model notices when one does."""

import re

import pytest
import seeds
from cache_simulate import SCRIPT
from cache_world import play
from seam import cache_bugs as plants

SEEDS = range(40)
HAPPENINGS = (
    "aborts, cache hits, clears, fault: flipped frame, forks, further samples, new weights under the old name, "
    "preemptions, queued receives, receive: cancelled, receive: incompatible, receive: prompt_mismatch, "
    "receivers with shorter prompts, receives of whole blocks, receives that had to verify, "
    "receives that had to verify after a change, saves during prefill, steps across a change, store hits, "
    "streamed offers, weight changes, rejected drafts, requests with trimmed windows, "
    "fetches that gained, fetches that had to hit, fetches with a dead source, fetches with a silent source, "
    "evictions during a read, fault: flipped in a cache"
)


def test_no_request_attends_to_a_wrong_row_and_clean_transfers_verify():
    counts, failures = seeds.run(play, SEEDS, SCRIPT)
    assert not failures, "\n".join(map(str, failures))
    kinds = [f"seeds with {kind} groups" for kind in ("full", "window", "compressed", "opaque", "state")]
    assert [name for name in [*HAPPENINGS.split(", "), *kinds] if not counts[name]] == []


@pytest.mark.parametrize(
    ("plant", "likely_seeds"),
    [
        (plants.a_windows_partly_written_block_is_shared, [43, 49]),
        (plants.a_receive_of_whole_blocks_brings_only_the_window, [2, 34]),
        (plants.weights_change_without_the_fingerprint, [9, 11]),
        (plants.an_offer_outlives_clear, [1, 4]),
        (plants.media_is_missing_from_the_key, [0, 6]),
        (plants.a_forked_child_fills_its_parents_pool, [0, 22]),
        (plants.frames_have_no_checksum, [6, 10]),
        (plants.state_is_saved_under_the_wrong_position, [3, 12]),
        (plants.a_received_window_is_sent_on, [79, 143]),
        (plants.reused_rows_are_not_copied, [3, 4]),
        (plants.a_peer_vouches_for_any_block, [5, 7, 8]),
        (plants.every_receive_is_refused, [0, 1]),
        (plants.nothing_is_cached, [0, 1]),
    ],
)
def test_a_planted_fault_is_caught(plant, likely_seeds, monkeypatch):
    """The likely seeds only save time. Races and changes to the world move a fault to other seeds."""
    pattern = plant(monkeypatch)
    failures = seeds.failures(play, [*likely_seeds, *range(200)], SCRIPT)
    assert any(re.match(pattern, str(failure), re.DOTALL) for failure in failures)
