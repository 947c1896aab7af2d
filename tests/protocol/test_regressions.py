"""Bugs that were found in the protocol, each staged by hand so that no change of timing can hide it."""

import pytest
from msgspec.structs import replace
from scene import Scene
from sim_store import Store

from kvferry.engine.protocol.limits import MAX_ID_BYTES
from kvferry.engine.protocol.messages import Done, Refuse, Result, Vote, Welcome
from kvferry.engine.verdict import Reason


@pytest.mark.parametrize(("spec", "tokens"), [("opaque", 24), ("state", 0)])
def test_a_torn_write_counts_as_a_write_when_a_store_then_falls_short(spec, tokens, monkeypatch):
    monkeypatch.setattr(Store, "reads_before_it_knows", lambda self: True)
    scene = Scene(spec=spec, script=["torn write"] * 2)
    scene.send(request := scene.request(tokens=32, computed=31, stored=8))
    scene.receive(request)
    scene.play()
    assert scene.outcome(scene.decode, "rload")[:2] == (tokens, "miss")


def test_a_store_that_holds_less_than_the_valid_prefix_is_not_asked_without_end():
    scene = Scene()
    assert scene.transfer(computed=24, stored=8)[:2] == (48, None)
    assert scene.outcome(scene.decode, "rload")[:2] == (24, "miss")


def test_a_queued_receive_that_starts_after_its_vote_gets_the_same_verdict():
    scene = Scene(receivers=2, tamper=lambda end, message: [] if type(message) is Vote else [message])
    scene.receive(scene.request(computed=24), ranks=[0])
    scene.receive(scene.request(computed=24, queued_s=0.5), ranks=[1])
    scene.at(0.1, scene.prefill.processes[0].kill)
    scene.play()
    assert scene.outcome(scene.decode)[:2] == (24, "peer_lost")


def test_the_longest_id_fits_in_every_frame_that_quotes_it():
    scene, name = Scene(senders=2, receivers=2), "\0" * MAX_ID_BYTES  # its repr is four times as long
    request = scene.request()
    request.id = name
    scene.send(request)  # one rank never votes
    scene.receive(request, ranks=[0])
    scene.play()
    assert scene.outcome(scene.decode, name).reason == "timeout"
    scene = Scene(senders=2)
    scene.send(request)  # nobody claims it
    scene.play()
    assert scene.outcome(scene.prefill, name).reason == "expired"


def test_a_peers_spec_may_hold_text_that_utf8_cannot():
    def tamper(end, message):
        if type(message) is Welcome:
            return [replace(message, spec=message.spec.replace(b'"encoding": ""', rb'"encoding": "\ud800"'))]
        return [message]

    assert Scene(tamper=tamper).transfer().reason == "incompatible"


def test_a_receivers_lost_rank_is_a_lost_peer_to_the_sender():
    scene = Scene(receivers=2)
    scene.send(request := scene.request())
    scene.receive(request, ranks=[0])
    scene.at(0.6, scene.decode.processes[0].step, scene.decode.processes[0].node.leave, ("it closed",))
    scene.play()
    assert (scene.outcome(scene.decode).reason, scene.outcome(scene.prefill).reason) == ("rank_lost", "peer_lost")


def test_a_copy_that_tears_after_an_abort_fails_the_rows_that_it_shares_with_a_good_one():
    endings = set()
    for seed in range(20):  # the second copy is revoked in time in some, and has begun in the others
        scene = Scene(seed=seed)

        def tamper(end, message, scene=scene):
            if type(message) is Result and message.start == 0:
                scene.at(0.1, scene.script.append, "torn write")
                scene.deliver(end, message, 0.2)
                scene.deliver(end, Refuse("r", Reason.EXPIRED, ""), 0.2)
            return [] if type(message) is Done else [message]

        scene.tamper = tamper
        assert scene.transfer()[:2] == (0, "expired")
        endings.add(bool(scene.script))
    assert endings == {False, True}
