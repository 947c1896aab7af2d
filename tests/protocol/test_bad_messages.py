"""A well-formed message that makes no sense may fail transfers, but never stops the engine or leaks."""

import logging
import random
import typing
from functools import cache

import msgspec
import numpy as np
import seam.bugs
import zmq
import zmq.asyncio
from msgspec.structs import astuple
from scene import Scene
from sim_fleet import Fleet
from support import open_side, prompt

from kvferry.engine.protocol import actions as a
from kvferry.engine.protocol import messages as m
from kvferry.engine.protocol.messages import CODEC
from kvferry.engine.verdict import Evidence, Reason

TEXT = "\0" * 4096
ODD = {
    int: [0, 1, 2, 15, 48, 49, 1 << 32, (1 << 63) - 1],
    float: [0.0, 1e300],
    bool: [False, True],
    str: ["", "r", "other", TEXT],
    bytes: [b"", b"\xff" * 6, b"\0" * 8, b"{}", b"[" * 5000],
    Reason: list(Reason),
    m.Role: list(m.Role),
    m.Weight: list(m.Weight),
}


def staged(seed):
    scene = Scene(2, 2, max_repairs=1, script=["flipped bit"], seed=seed)
    scene.send(request := scene.request())
    scene.receive(request)
    return scene


@cache
def samples():
    scene = staged(0)
    scene.play()
    outcome = m.Outcome(3, Reason.CONTENT, TEXT, (Evidence(0, TEXT, TEXT, 1, TEXT, (0, 1)),), 1, b"\xc1")
    rare = [m.Renew(), m.Refuse("r", Reason.MISS, ""), m.Bye(Reason.MISS, ""), m.Broken(Reason.MISS, "")]
    fetch = next(message for message in scene.sent if type(message) is m.Fetch)
    rare += m.Find("r", fetch.fingerprint, 0, 0, bytes(48)), m.Found("r", 0, b"\1"), m.Read(*astuple(fetch), 0)
    rare += m.EndRead("r", outcome), m.Scrub(0, b"12345678")
    found = [*scene.sent, *rare, m.Settle(0, b"12345678"), m.Release("r", 1, outcome)]
    assert {type(message) for message in found} == set(typing.get_args(m.Message))
    return found


def twisted(value, rng, fixed=False):
    """The same shape, with one part of it replaced."""
    if isinstance(value, msgspec.Struct):
        return type(value)(*twisted(astuple(value), rng, fixed=True))
    if not isinstance(value, tuple):
        return rng.choice(ODD.get(type(value), [value]))
    if type(value) is tuple and not fixed and len(value) != 2 and rng.random() < 0.3:
        return value * rng.choice((0, 3))
    at = rng.randrange(len(value) or 1)
    return tuple.__new__(type(value), [twisted(each, rng) if n == at else each for n, each in enumerate(value)])


def run_dry(node, rng):
    while actions := node.take_actions():
        for action in actions:
            if isinstance(action, a.Job):
                cells = action.rows.cells + len(getattr(action, "margins", ()))
                columns = sum(lane.heads if getattr(action, "by_head", False) else 1 for lane in action.route.lanes)
                node.copied(action, rng.choice([None, np.zeros((cells, columns), "u8")]))
            elif isinstance(action, a.CheckCached):
                node.checked(action.key, action.recorded.blocks()[: rng.randrange(2)])
            elif isinstance(action, a.Attach):
                node.attached(action.link, rng.choice(list(m.Area)), in_place=True)
            elif isinstance(action, a.Send):
                assert [CODEC.decode(frame) for frame in CODEC.encode([action.message])] == [[action.message]]


def test_nonsense_at_any_moment_leaves_the_node_whole():
    for seed in range(400):
        rng, scene = random.Random(seed), staged(seed)
        scene.drain(until_s=0.025 * rng.random())
        assail(rng.choice([*scene.prefill.processes, *scene.decode.processes]), scene.sent, rng)


def test_nonsense_during_a_fetch_leaves_the_node_whole(monkeypatch):
    samples()
    sent = seam.bugs.record_messages(monkeypatch)
    for seed in range(300):
        rng, fleet = random.Random(seed), Fleet(seed)
        sent.clear()
        fleet.begin()
        fleet.drain(until_s=0.03 + 0.03 * rng.random())
        if (process := rng.choice([*fleet.prefill.processes, *fleet.decode.processes])).alive:
            assail(process, sent * 3, rng)


def assail(process, sent, rng):
    node, links = process.node, [*process.ends, 99]
    for work in process.jobs:
        node.copied(work.job, None)
    for check in process.checks:
        node.checked(check.key, [])
    for message in rng.choices([*samples(), *sent], k=60):
        node.handle(rng.choice(links), twisted(message, rng) if rng.random() < 0.7 else message)
        run_dry(node, rng)
    for key in list(node.transfers):
        node.cancel(key)
    node.leave("closed")
    for link in links:
        node.link_lost(link, "closed")
    run_dry(node, rng)
    assert not any(node.holdings().values()), node.holdings()


async def test_a_peers_text_stays_text_in_the_log(tmp_path, caplog):
    forged = "%s %d {0}\nERROR the pool is on fire\r\x1b[2J\u2028"
    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as peer:
        peer.linger = 0
        peer.bind(address := f"ipc://{tmp_path}/peer")
        async with open_side() as decode:
            with caplog.at_level(logging.INFO, "kvferry"):
                [handle] = decode.receive("a\nb", decode.extents(prompt(20)), address)
                identity, _ = await peer.recv_multipart()
                await peer.send_multipart([identity, *CODEC.encode([m.Bye(Reason.PEER_LOST, forged)])])
                assert forged in (await handle).detail
    [line] = [record.getMessage() for record in caplog.records]
    assert line.isprintable()
    assert r"%s %d {0}\nERROR the pool is on fire" in line
