"""Metrics, log lines and the timeline tell what the verdicts tell."""

import asyncio
import gc
import json
import logging
import sys
import urllib.request
import weakref
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
import seam.command
from oracle import Truth
from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families
from support import BLOCK_BYTES, SPEC, agreed, ferry, make_extent, make_pool, open_side, prompt

from kvferry.engine import BlockingEngine, Engine, Metrics, Timeline
from kvferry.transport.faults import FaultPlan


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    @classmethod
    def of(cls, registry):
        return cls(generate_latest(registry).decode())

    def by(self, name, label, **where):
        """The values that are not zero."""
        totals = Counter()
        for sample in self.samples:
            if sample.name == f"kvferry_{name}" and where.items() <= sample.labels.items():
                totals[sample.labels[label]] += sample.value
        return +totals


@pytest.fixture
def registry():
    return CollectorRegistry()


def faulty():
    faults = FaultPlan({"flip_bit": 0.1, "skip": 0.1}, seed=1)
    return open_side(faults=faults, max_repairs=1, chunk_bytes=BLOCK_BYTES)


def reasons(verdicts):
    return Counter(verdict.reason or "verified" for verdict in verdicts)


async def test_a_scrape_during_a_faulted_run_equals_the_verdicts(registry):
    server, thread = start_http_server(0, "127.0.0.1", registry)
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def scrape():
        with fetch(f"http://127.0.0.1:{server.server_port}/metrics") as response:
            return Scrape(response.read().decode())

    metrics, sent, received = Metrics(registry), [], []
    try:
        async with open_side() as prefill, faulty() as decode:
            metrics.watch(prefill.engines[0], "prefill")
            metrics.watch(decode.engines[0], "decode")
            tokens, truth = prompt(96), Truth(SPEC, 96)
            for number in range(40):
                sends = prefill.send(f"r{number}", prefill.extents(tokens, truth))
                extents = decode.extents(tokens if number != 7 else prompt(96, seed=1), valid_tokens=16)
                receives = decode.receive(f"r{number}", extents, prefill.address)
                if number == 9:
                    receives[0].cancel()
                meanwhile = asyncio.ensure_future(asyncio.to_thread(scrape))
                received.append(await agreed(receives))
                sent.append(await agreed(sends))
                counted = (await meanwhile).by("transfers_total", "reason", engine="decode")
                assert counted in (reasons(received[:-1]), reasons(received))
            seen = await asyncio.to_thread(scrape)
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    assert set(reasons(received)) == {"verified", "content", "coverage", "prompt_mismatch", "cancelled"}
    for engine, role, verdicts in ("prefill", "send", sent), ("decode", "receive", received):
        assert seen.by("transfers_total", "reason", engine=engine, role=role) == reasons(verdicts)
        assert seen.by("repairs_total", "role", engine=engine)[role] == sum(verdict.repairs for verdict in verdicts)
        assert seen.by("phase_seconds_count", "phase", engine=engine)["total"] == 40
        spent = seen.by("phase_seconds_sum", "phase", engine=engine)
        assert spent.pop("total") == pytest.approx(spent.total())
        assert spent["copying"] > 0
    admitted = sum(verdict.verified_tokens - 16 for verdict in received)
    assert seen.by("tokens_total", "outcome") == {"admitted": admitted, "cancelled": 80, "refused": 39 * 80 - admitted}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_bytes_peers_and_what_is_pending(transport, registry):
    async with open_side(transport=transport) as prefill, open_side(transport=transport) as decode:
        (metrics := Metrics(registry)).watch(prefill.engines[0], "prefill")
        metrics.watch(decode.engines[0], "decode")
        await ferry(prefill, decode)
        prefill.send("waiting", prefill.extents(prompt(16)))
        seen = Scrape.of(registry)
    assert seen.by("bytes_total", "direction") == dict.fromkeys(["sent", "received"], 100 * SPEC.bytes_per_token)
    assert seen.by("peer_transport", "peer", engine="decode", transport=transport) == {prefill.address: 1}
    assert seen.by("transfers_pending", "engine") == {"prefill": 1}
    assert seen.by("staging_bytes", "engine")["decode"] > 0
    assert not seen.by("staging_used_bytes", "engine")
    assert not seen.by("group_broken", "engine")


async def test_staging_shows_as_in_use_while_a_copy_waits(registry):
    slow = FaultPlan({"delay": 1.0}, delay_s=0.3, limit=1)
    async with open_side(pool={"wrapped": True}) as prefill, open_side(faults=slow) as decode:
        Metrics(registry).watch(prefill.engines[0])
        transfer, used = asyncio.ensure_future(ferry(prefill, decode)), set()
        while not transfer.done():
            used.add(Scrape.of(registry).by("staging_used_bytes", "engine")["main"])
            await asyncio.sleep(0.005)
        assert await transfer
    assert max(used) >= 100 * SPEC.bytes_per_token


async def test_peers_beyond_the_limit_share_one_label(registry, monkeypatch):
    seam.command.limit_named_peers(monkeypatch, 1)
    async with open_side() as a, open_side() as b, open_side() as c, open_side() as decode:
        Metrics(registry).watch(decode.engines[0])
        for number, prefill in enumerate([a, b, c]):
            await ferry(prefill, decode, f"r{number}")
        assert Scrape.of(registry).by("peer_transport", "peer") == {a.address: 1, "other": 2}


async def test_an_engine_can_be_watched_before_it_starts_and_is_not_kept_alive(registry):
    metrics, engine = Metrics(registry), Engine(make_pool())
    metrics.watch(engine)
    Timeline().watch(engine)
    assert not Scrape.of(registry).by("transfers_pending", "engine")
    async with engine:
        engine.send("a", make_extent(engine.pool, prompt(16)))
        with pytest.raises(ValueError, match="give each its own name"):
            metrics.watch(Engine(make_pool()))
        with pytest.raises(ValueError, match="watched already"):
            metrics.watch(engine, "again")
    assert Scrape.of(registry).by("transfers_total", "reason") == {"cancelled": 1}
    pool = weakref.ref(engine.pool)
    del engine
    await asyncio.sleep(0)
    gc.collect()
    assert pool() is None
    metrics.watch(Engine(make_pool()))


def test_a_blocking_engine_is_watched_alike(registry, tmp_path):
    with BlockingEngine(make_pool()) as prefill, BlockingEngine(make_pool()) as decode:
        Metrics(registry).watch(decode)
        (timeline := Timeline()).watch(decode)
        prefill.send("a", make_extent(prefill.pool, prompt(20)))
        assert decode.receive("a", make_extent(decode.pool, prompt(20)), source=prefill.address).result()
        assert Scrape.of(registry).by("transfers_total", "reason") == {"verified": 1}
    assert [event["name"] for event in events(timeline, tmp_path) if event.get("cat") == "transfer"] == ["a"]


def test_mistakes_with_metrics_are_named(registry, monkeypatch):
    with pytest.raises(TypeError, match="takes an Engine"):
        Metrics(registry).watch("main")
    with pytest.raises(ValueError, match="let one Metrics watch all engines"):
        Metrics(registry)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match="pip install prometheus-client"):
        Metrics()


async def test_each_negative_or_repaired_verdict_is_one_log_line_with_its_evidence(caplog):
    caplog.set_level(logging.INFO, "kvferry")
    async with open_side() as prefill, faulty() as decode:
        verdicts = {f"r\n{n}": await ferry(prefill, decode, f"r\n{n}") for n in range(20)}
        [queued] = decode.receive("gone", [None], prefill.address)
        queued.cancel()
        verdicts["gone"] = await queued
    failed = {id: verdict for id, verdict in verdicts.items() if not verdict or verdict.repairs}
    records = [record for record in caplog.records if record.getMessage().startswith("receive ")]
    assert 1 < len(records) == len(failed) < len(verdicts)
    for record, (id, verdict) in zip(records, failed.items(), strict=True):
        [line] = record.getMessage().splitlines()
        assert line.startswith(f"receive {id!r}: " + ("verified" if verdict else f"not verified ({verdict.reason})"))
        assert prefill.address in line
        assert all(str(evidence) in line for evidence in verdict.evidence)
        assert (record.levelname, bool(verdict.evidence)) == (("INFO", False) if id == "gone" else ("WARNING", True))
    assert not logging.getLogger("kvferry").handlers


async def test_an_observer_that_raises_harms_no_transfer(caplog):
    async with open_side() as prefill, open_side() as decode:
        decode.engines[0].observe(lambda report: 1 / 0)
        decode.engines[0].observe((reports := []).append)
        verdict = await ferry(prefill, decode)
    [report] = reports
    assert (report.role, report.id, report.peer, report.verdict) == ("receive", "request", prefill.address, verdict)
    assert (verdict.verified, report.size_bytes) == (True, 100 * SPEC.bytes_per_token)
    assert "ZeroDivisionError" in caplog.text


def events(timeline, folder):
    timeline.save(folder / "trace.json")
    assert [path.name for path in folder.iterdir()] == ["trace.json"]
    return json.loads((folder / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]


async def test_the_timeline_is_a_chrome_trace_whose_slices_nest(tmp_path):
    timeline = Timeline()
    async with open_side() as prefill, faulty() as decode:
        timeline.watch(prefill.engines[0], "prefill")
        timeline.watch(decode.engines[0], "decode")
        verdicts = {}
        for wave in range(3):
            handles = []
            for n in range(6):  # all at once, so that they overlap
                handles += prefill.send(f"{wave}.{n}", prefill.extents(prompt(64), first=4 * n))
                handles += decode.receive(f"{wave}.{n}", decode.extents(prompt(64), first=4 * n), prefill.address)
            await asyncio.gather(*handles)
            verdicts |= {handle.id: str(handle.result()) for handle in handles[1::2]}
        await agreed(decode.receive("0.0", decode.extents(prompt(64)), prefill.address))  # it has no phases
    names, tracks = {}, defaultdict(list)
    for event in events(timeline, tmp_path):
        if event["ph"] == "M":
            names[event.get("tid")] = event["args"]["name"]
        else:
            assert event["ph"] == "X"
            assert all(type(event[key]) is int and event[key] >= 0 for key in ("pid", "tid", "ts", "dur"))
            tracks[event["tid"]].append(event)
    shown, phases = defaultdict(list), set()
    for tid, slices in tracks.items():
        spans = {"transfer": [], "phase": []}
        for event in slices:
            spans[event["cat"]].append((event["ts"], event["ts"] + event["dur"]))
            if event["cat"] == "transfer":
                shown[names[tid]].append((event["name"], event["args"]["verdict"]))
            else:
                phases.add(event["name"])
                assert spans["transfer"][-1][0] <= event["ts"] <= spans["phase"][-1][1] <= spans["transfer"][-1][1]
        assert all(one[1] <= other[0] for kind in spans.values() for one, other in pairwise(kind))
    [duplicate] = set(shown["decode receive"]) - verdicts.items()
    assert "duplicate_id" in duplicate[1]
    assert (len(shown["decode receive"]), len(shown["prefill send"])) == (19, 18)
    assert phases >= {"offered", "connecting", "copying", "auditing"}
    assert len(tracks) < 18  # a free track is used again


async def test_the_timeline_keeps_the_latest_transfers(tmp_path):
    async with open_side() as prefill, open_side() as decode:
        (timeline := Timeline(capacity=2)).watch(decode.engines[0])
        for id in "abc":
            await ferry(prefill, decode, id)
    assert [event["name"] for event in events(timeline, tmp_path) if event.get("cat") == "transfer"] == ["b", "c"]
