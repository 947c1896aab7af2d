"""Ranks agree however their calls, votes and clocks fall."""

from collections import Counter

import pytest
from scene import Scene
from sim_world import TIMEOUT_S

from kvferry.engine.protocol.limits import BARRIER_GRACE_S
from kvferry.engine.protocol.messages import Decision, Done, Vote


def held_until(scene, kind, when_s, chosen):
    def tamper(end, message):
        if type(message) is kind and chosen(end):
            scene.deliver(end, message, when_s - scene.now_s)
            return []
        return [message]

    return tamper


@pytest.mark.parametrize(
    ("kind", "deadline_s"), [(Done, TIMEOUT_S), (Vote, TIMEOUT_S + BARRIER_GRACE_S)], ids=["its own", "rank 0's"]
)
def test_a_rank_that_finishes_at_a_deadline_gets_the_others_verdict(kind, deadline_s):
    reasons = Counter()
    for seed in range(200):
        scene = Scene(receivers=2, seed=seed)
        late, when_s = scene.decode.processes[1], deadline_s * (0.99 + 0.02 * seed / 200)
        scene.tamper = held_until(scene, kind, when_s, lambda end, late=late: late in (end.process, end.far.process))
        reasons[scene.transfer(tokens=16).reason] += 1
        assert scene.decode.whole
    assert reasons.keys() == {None, "timeout"}
    assert min(reasons.values()) > 50


def test_the_survivors_agree_when_a_rank_dies_after_voting():
    reasons = set()
    for seed in range(40):
        scene = Scene(receivers=3, seed=seed)

        def tamper(end, message, scene=scene):
            if type(message) is Vote and end.process is scene.decode.processes[2]:
                scene.at(0.004 * scene.random(), end.process.kill)
            return [message]

        scene.tamper = tamper
        reasons.add(scene.transfer(tokens=16).reason)
        assert all(process.node.group.broken for process in scene.decode.processes[:2])
    assert {None, "rank_lost"} <= reasons <= {None, "rank_lost", "peer_lost"}  # the sender may notice first


def test_a_rank_that_never_hears_the_decision_admits_nothing_and_breaks_the_group():
    scene = Scene(receivers=2, tamper=lambda end, message: [] if type(message) is Decision else [message])
    scene.send(request := scene.request())
    scene.receive(request)
    scene.play()
    assert [process.finished[0].outcome[:2] for process in scene.decode.processes] == [(48, None), (0, "rank_lost")]
    assert all(process.node.group.broken for process in scene.decode.processes)


@pytest.mark.parametrize("absent", range(4))
def test_ranks_out_of_step_admit_what_all_have_and_reject_what_one_never_heard_of(absent):
    scene = Scene(receivers=4)
    first, second = scene.request("a"), scene.request("b")
    scene.send(first)
    scene.send(second)
    for rank in range(4):
        scene.receive(first, 0.1 * (rank % 2), [rank])
        scene.receive(second, 0.1 - 0.1 * (rank % 2), [rank] * (rank != absent))
    scene.receive(second, 10, [absent])  # long after the decision
    scene.play()
    assert scene.outcome(scene.decode, "a")[:2] == (48, None)
    assert scene.outcome(scene.decode, "b")[:3] == (0, "timeout", f"ranks [{absent}] did not vote on 'b' in time")
    assert [len(process.finished) for process in scene.decode.processes] == [2] * 4
    assert scene.decode.whole


def test_clocks_need_not_agree():
    def endings(*skews_s):
        scene = Scene(senders=2, receivers=2)
        processes = [*scene.prefill.processes, *scene.decode.processes]
        for process, skew_s in zip(processes, skews_s, strict=True):
            process.skew_s = 10_000 + skew_s
        scene.send(queued := scene.request("queued", queued_s=3 * scene.lease_s))
        scene.receive(queued)
        scene.send(scene.request("unclaimed"))
        scene.receive(scene.request("unoffered"))
        scene.play()
        ends = [(process, end) for process in processes for end in process.finished]
        reasons = {(end.key.id, end.outcome.reason) for _, end in ends}
        assert reasons == {("queued", None), ("unclaimed", "expired"), ("unoffered", "timeout")}
        return [end.history[-1][1] - process.skew_s for process, end in ends]

    alike = pytest.approx(endings(0, 0, 0, 0), abs=0.01)
    assert endings(3600, 3600, 0, 0) == alike
    assert endings(0, 0, 3600, 3600) == alike
    assert endings(0, 3600, 0, -3600) == alike
