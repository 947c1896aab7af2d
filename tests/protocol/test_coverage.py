"""What a sender attests must be exactly what was asked for. Real engines rarely say anything else, so these do."""

import itertools

import pytest
from msgspec.structs import replace
from scene import CHUNK_BYTES, ROW_BYTES, Scene, first_attempt

from kvferry.engine.protocol.messages import Done, Fetch, Result

TOTAL_BYTES = 3 * CHUNK_BYTES
ORDERS = list(itertools.permutations(range(3)))


def total(done, size_bytes):
    return replace(done, size_bytes=size_bytes)


# Each rewrites an honest answer of three chunks, and is followed by the tokens that may still be admitted.
WRONG_ANSWERS = {
    "short": (lambda r, done: [r[0], r[2], total(done, 2 * CHUNK_BYTES)], 16),
    "short, but claims all": (lambda r, done: [r[0], r[2], done], 16),
    "excess": (lambda r, done: [*r, r[2], total(done, 4 * CHUNK_BYTES)], 32),
    "a skip and a duplicate that add up": (lambda r, done: [r[0], r[0], r[2], done], 0),
    "whole, but claims more": (lambda r, done: [*r, total(done, TOTAL_BYTES + 1)], 0),
    "whole, but claims less": (lambda r, done: [*r, total(done, TOTAL_BYTES - 1)], 0),
    "whole, but claims nothing": (lambda r, done: [*r, total(done, 0)], 0),
    "success and no result": (lambda r, done: [done], 0),
    "success that attests 0 bytes": (lambda r, done: [total(done, 0)], 0),
    "results that attest 0 bytes": (lambda r, done: [*(replace(each, size_bytes=0) for each in r), done], 0),
    "an unknown span besides": (lambda r, done: [*r, replace(r[0], span=7), done], 0),
    "rows beyond the prompt": (lambda r, done: [*r[:2], replace(r[2], start=48, stop=64), done], 0),
    "no digests": (lambda r, done: [*r[:2], replace(r[2], digests=b""), done], 0),
}


def test_exact_coverage_verifies():
    scene = Scene()
    assert scene.transfer()[:2] == scene.outcome(scene.prefill)[:2] == (48, None)
    assert [each.size_bytes for each in scene.sent if type(each) is Result] == [CHUNK_BYTES] * 3
    assert [each.size_bytes for each in scene.sent if type(each) is Done] == [TOTAL_BYTES]


@pytest.mark.parametrize("answer", WRONG_ANSWERS)
def test_any_other_coverage_does_not(answer):
    rewrite, tokens = WRONG_ANSWERS[answer]
    scene = Scene(tamper=first_attempt(rewrite))
    outcome = scene.transfer()
    assert (outcome.reason, outcome.tokens) == ("coverage", tokens)
    assert outcome.evidence
    assert scene.outcome(scene.prefill).reason == "coverage"


@pytest.mark.parametrize("answer", WRONG_ANSWERS)
def test_one_repair_mends_it(answer):
    outcome = Scene(tamper=first_attempt(WRONG_ANSWERS[answer][0]), max_repairs=1).transfer()
    assert (outcome.reason, outcome.tokens, outcome.repairs) == (None, 48, 1)


def test_coverage_that_is_never_attested_is_unknown_and_does_not_verify():
    outcome = Scene(tamper=first_attempt(lambda results, done: results)).transfer()
    assert outcome.reason == "timeout"


def test_several_writers_add_up():
    scene = Scene(senders=2)
    assert scene.transfer()[:2] == (48, None)
    assert [each.size_bytes for each in scene.sent if type(each) is Done] == [TOTAL_BYTES // 2] * 2


def test_one_writers_excess_does_not_make_up_for_anothers_shortfall():
    twice = first_attempt(lambda results, done: [*results, *results, total(done, TOTAL_BYTES)], sender=0)
    never = first_attempt(lambda results, done: [total(done, 0)], sender=1)
    scene = Scene(senders=2, tamper=lambda end, message: (twice, never)[end.process.config.rank](end, message))
    assert scene.transfer()[:2] == (0, "coverage")


def test_a_failed_submission_attests_nothing():
    scene = Scene(script=["failed copy"])
    outcome = scene.transfer()
    [failed] = [each for each in scene.sent if type(each) is Result and each.size_bytes != CHUNK_BYTES]
    assert (failed.size_bytes, failed.digests) == (0, b"")
    assert [each.size_bytes for each in scene.sent if type(each) is Done] == [2 * CHUNK_BYTES]
    assert (outcome.reason, outcome.tokens) == ("coverage", failed.start)


@pytest.mark.parametrize("order", ORDERS)
def test_chunks_may_come_in_any_order(order):
    outcome = Scene(tamper=first_attempt(lambda results, done: [*(results[n] for n in order), done])).transfer()
    assert (outcome.reason, outcome.tokens, outcome.repairs) == (None, 48, 0)


@pytest.mark.parametrize("doubled", range(3))
def test_a_doubled_chunk_alone_is_fetched_again_wherever_it_comes(doubled):
    for order in set(itertools.permutations([0, 1, 2, doubled])):
        tamper = first_attempt(lambda results, done, order=order: [*(results[n] for n in order), done])
        scene = Scene(tamper=tamper, max_repairs=1)
        outcome = scene.transfer()
        assert (outcome.reason, outcome.tokens, outcome.repairs) == (None, 48, 1)
        [[again]] = [each.spans for each in scene.sent if type(each) is Fetch and each.attempt]
        assert (again.start, again.stop) == (16 * doubled, 16 * doubled + 16)
        assert outcome.evidence[0][1:4] == ("coverage", 16 * ROW_BYTES, 32 * ROW_BYTES)


@pytest.mark.parametrize(
    "change",
    [
        {"stop": 49},
        {"start": 48, "stop": 64},
        {"start": 20, "stop": 20},
        {"start": 30, "stop": 20},
        {"stop": 1 << 62},
        {"cell": 0},
        {"lanes": b""},
        {"lanes": b"\0\0\0"},
        {"lanes": b"\x09\0\0\0\1\0"},  # a tenth buffer
        {"lanes": b"\0\0\1\0\2\0"},  # a third head
    ],
    ids=str,
)
def test_a_range_outside_the_offer_is_refused_before_any_copy(change):
    def tamper(end, message):
        if type(message) is Fetch:  # behind a span that is in order
            return [replace(message, spans=(*message.spans, message.spans[0]._replace(**change)))]
        return [message]

    scene = Scene(tamper=tamper, script=["slow copy"])
    outcome = scene.transfer()
    assert (outcome.reason, outcome.tokens) == ("coverage", 0)
    assert "outside the offer" in outcome.detail
    assert scene.script == ["slow copy"], "no copy began"
