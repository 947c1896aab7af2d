"""Real use fits within the limits. Past one, the refusal comes at once and names it."""

import numpy as np
import pytest
import seam.limits
import torch

from kvferry.engine import CacheSpec, Shard
from kvferry.engine.extent import Prompt, Snapshot
from kvferry.engine.protocol import actions as a
from kvferry.engine.protocol import limits
from kvferry.engine.protocol import messages as m
from kvferry.engine.protocol.context import Config
from kvferry.engine.protocol.messages import CODEC
from kvferry.engine.protocol.node import Node
from kvferry.kernels.table import MAX_BLOCKS, MAX_DIGESTS
from kvferry.transport.codec import MAX_FRAME_BYTES

SPEC = CacheSpec.attention(model="one layer", layers=1, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
[GROUP] = SPEC.groups


def make_node(incarnation):
    sizes = {"timeout_s": 30, "lease_s": 30, "max_repairs": 0, "block_rows": {GROUP.name: 16}}
    return Node(Config(spec=SPEC, shard=Shard(), address=f"node {incarnation}", incarnation=incarnation, **sizes))


def snapshot(tokens):
    return Snapshot(SPEC, Prompt(range(tokens), b""), {GROUP.name: np.arange(-(-tokens // 16))}, 0, 0, {})


def exchange(sender, receiver):
    """Carry frames both ways, with copies that move nothing, until both are quiet. Returns the outcomes."""
    outcomes = []
    while sender.context.actions or receiver.context.actions:
        for node, other, link in (sender, receiver, -1), (receiver, sender, 1):
            messages = []
            for action in node.take_actions():
                match action:
                    case a.Send():
                        messages.append(action.message)
                    case a.Job():
                        node.copied(action, np.ones((action.rows.cells, len(action.route.lanes)), dtype=np.uint64))
                    case a.Attach():
                        node.attached(action.link, m.Area.POOL, in_place=True)
                    case a.Finish():
                        outcomes.append(action.outcome)
            for frame in CODEC.encode(messages):
                for message in CODEC.decode(frame):
                    other.handle(link, message)
    return outcomes


def greeted():
    node = make_node(1)
    node.handle(1, m.Hello())
    node.take_actions()
    return node


def test_a_million_token_prompt_fits():
    sender, receiver, extent = make_node(1), make_node(2), snapshot(1 << 20)
    sender.send("a", extent, 1 << 20, bytes(limits.MAX_META_BYTES))
    receiver.receive("a", "node 1", extent)
    assert [outcome[:2] for outcome in exchange(sender, receiver)] == [(1 << 20, None)] * 2
    assert receiver.context.counters["bytes_received"] == SPEC.bytes_per_token << 20


def test_the_largest_result_fits_in_a_frame():
    result = m.Result("x" * limits.MAX_ID_BYTES, 0, 0, 0, 1, 1, bytes(8 * MAX_DIGESTS), 0, 0, bytes(8 * MAX_BLOCKS + 8))
    [frame] = CODEC.encode([result])
    assert len(frame) < MAX_FRAME_BYTES
    assert CODEC.decode(frame) == [result]


def test_ten_thousand_transfers_may_be_pending_before_their_offers():
    sender, receiver, extent = make_node(1), make_node(2), snapshot(16)
    for number in range(10_000):
        receiver.receive(str(number), "node 1", extent)
    assert exchange(sender, receiver) == []
    for number in range(10_000):
        sender.send(str(number), extent, 16, None)
    assert [outcome[:2] for outcome in exchange(sender, receiver)] == [(16, None)] * 20_000
    assert not any([*sender.holdings().values(), *receiver.holdings().values()])


@pytest.mark.parametrize("role", m.Role)
def test_one_transfer_too_many_is_refused_and_the_rest_go_on(role, monkeypatch):
    seam.limits.lower(monkeypatch, MAX_PENDING=5)
    node, extent = make_node(1), snapshot(16)
    for name in "abcdef":
        node.send(name, extent, 16, None) if role is m.Role.SEND else node.receive(name, "node 2", extent)
    [finish] = [action for action in node.take_actions() if type(action) is a.Finish]
    assert (finish.key.id, finish.outcome.reason) == ("f", "overloaded")
    assert finish.outcome.detail == "the limit of 5 pending transfers is reached"
    assert len(node.transfers) == 5


@pytest.mark.parametrize(
    ("limit", "value", "kept", "detail"),
    [
        ("MAX_PENDING", 100, 100, "the limit of 100 requests without an offer"),
        ("MAX_PARKED_BYTES", 50 * 261, 50, "fill their 13050 bytes"),
    ],
)
def test_claims_on_unknown_ids_are_bounded_and_go_with_their_link(limit, value, kept, detail, monkeypatch):
    seam.limits.lower(monkeypatch, **{limit: value})
    node = greeted()
    for number in range(20_000):
        node.handle(1, m.Claim(f"{number:05}", 2, SPEC.fingerprint))
    refusals = [action.message for action in node.take_actions()]
    assert (node.holdings()["parked"], len(refusals)) == (kept, 20_000 - kept)
    assert all(refusal.reason == "overloaded" and detail in refusal.detail for refusal in refusals)
    node.link_lost(1, "closed")
    assert not any(node.holdings().values())


def test_only_the_latest_ids_are_remembered(monkeypatch):
    seam.limits.lower(monkeypatch, MAX_REMEMBERED=100)
    node, extent = greeted(), snapshot(16)
    for number in range(1000):
        node.handle(1, m.Release(str(number), 2, m.Outcome(16, None)))  # before its offer
        node.send(str(number), extent, 16, None)
    assert [action.outcome[:2] for action in node.take_actions()] == [(16, None)] * 1000
    assert [number for number in range(1000) if node.used(m.Key(m.Role.SEND, str(number)))] == list(range(900, 1000))
    assert len(node.barrier.decisions) == 100
    assert not any(node.holdings().values())
